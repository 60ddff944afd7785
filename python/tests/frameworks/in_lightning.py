import contextlib
import logging
import warnings

import lightning
import torch
from checks import (
    Noisy,
    Ours,
    Stateful,
    Stateless,
    Torchs,
    alone,
    assert_no_draw_repeats,
    numbers,
    of_all_ranks,
    on_two_ranks,
    seed_everything,
    world,
)
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)


class Model(lightning.LightningModule):
    def __init__(self, make_loader, counts_steps):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.float64))
        self.make_loader, self.counts_steps, self.seen = make_loader, counts_steps, []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        batch = (torch.cat(batch) if isinstance(batch, list) else batch)[:, :4]
        self.seen.append(batch.tolist())
        return (batch @ self.weight - 1).square().mean()

    def configure_optimizers(self):
        assert not self.counts_steps or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1e-3)


class Validated(Model):
    def val_dataloader(self):
        return Ours(Noisy(), 4)

    def validation_step(self, _batch):
        pass


def fit(make_loader, save=None, resume=None, kind=Model, counts_steps=False, **options):
    """Three epochs, by default of four batches on each rank."""
    seed_everything(1 if resume else 0)
    model = kind(make_loader, counts_steps)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world(),
        strategy="ddp" if world() > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=save is not None,
        callbacks=save,
        **{"max_epochs": 3} | options,
    )
    trainer.fit(model, ckpt_path=resume)
    assert trainer.world_size == world()
    return model


def saving(directory, **options):
    return ModelCheckpoint(directory, "{step}", save_top_k=-1, **options)


def assert_resumes(directory, make_loader, steps=(5, 8), **options):
    """From inside the second epoch, from its last batch, and from its end."""
    directory = directory / str(max(of_all_ranks(len(list(directory.iterdir())))))
    save = [saving(directory / "batch", every_n_train_steps=1), saving(directory / "epoch")]
    unbroken = fit(make_loader, save, **options)
    for when, step in [*(("batch", step) for step in steps), ("epoch", steps[-1])]:
        resumed = fit(make_loader, resume=directory / when / f"step={step}.ckpt", **options)
        assert resumed.seen == unbroken.seen[step:], (when, step, numbers(resumed.seen))
        assert torch.equal(resumed.weight, unbroken.weight)
    return unbroken


def check_it_trains_to_the_weights_of_torchs_loader(_):
    for workers, options in [
        ({"num_workers": 2}, {"reload_dataloaders_every_n_epochs": 1}),
        ({"num_workers": 2, "persistent_workers": True}, {"limit_train_batches": 1}),
        ({}, {"kind": Validated}),
    ]:
        ours, torchs = (
            fit(lambda: kind(Noisy(), 2, shuffle=True, **workers), **options)  # noqa: B023
            for kind in (Ours, Torchs)
        )
        assert ours.seen == torchs.seen and torch.equal(ours.weight, torchs.weight)


def check_a_resumed_run_equals_an_unbroken_one(directory):
    assert_resumes(directory, lambda: Ours(Noisy(), 2, shuffle=True, num_workers=2))
    assert_resumes(directory, lambda: Ours(Noisy(), 2, shuffle=True))


def check_with_a_seed_each_epoch_and_rank_differs(directory):
    def make(**options):
        return lambda: Ours(Noisy(), 2, shuffle=True, seed=0, **options)

    plain = assert_resumes(directory, make(num_workers=1))
    reloaded = assert_resumes(directory, make(), reload_dataloaders_every_n_epochs=1)
    assert reloaded.seen == plain.seen
    assert_no_draw_repeats(plain.seen)
    epochs = [numbers(plain.seen[start : start + 4]) for start in (0, 4, 8)]
    assert len(set(map(tuple, epochs))) == 3
    assert sorted(n for part in of_all_ranks(epochs[1]) for n in part) == [*range(8 * world())]


def check_a_stream_resumes_on_each_rank(directory):
    assert_resumes(directory, lambda: Ours(Stateful(), 2, num_workers=2), steps=(5, 7, 8))
    assert_resumes(directory, lambda: Ours(Stateful(), 2))
    seeded = assert_resumes(directory, lambda: Ours(Stateless(), 2, seed=0, replay=True))
    assert_no_draw_repeats(seeded.seen)


def check_what_resumes_with_torchs_loader_resumes_with_ours(directory):
    changes = [
        (lambda kind: kind(Noisy(), 2, shuffle=True), lambda kind: kind(Noisy(), 1, shuffle=True)),
        (
            lambda kind: kind(Noisy(), 2, shuffle=True),
            lambda kind: kind(Noisy(28), 2, shuffle=True),
        ),
        (lambda kind: kind(Stateless(), 2), lambda kind: kind(Stateless(), 2)),
    ]
    for number, (before, after) in enumerate(changes):
        seen = {}
        for kind in (Ours, Torchs):
            own = directory / f"{number}-{kind is Ours}"
            save = saving(own, every_n_train_steps=1)
            fit(lambda: before(kind), save, max_epochs=2)  # noqa: B023
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                seen[kind] = fit(lambda: after(kind), resume=own / "step=6.ckpt").seen  # noqa: B023
            assert any("starts again" in str(each.message) for each in caught) == (kind is Ours)
        assert len(seen[Ours]) == len(seen[Torchs]) > 0
    assert fit(lambda: Ours(Noisy(), 2), resume=directory / "0-False/step=4.ckpt").seen


@alone
def check_it_resumes_whatever_the_trainers_options(directory):
    def make():
        return Ours(Noisy(), 2, shuffle=True, seed=0)

    assert_resumes(directory, make, steps=(4, 6), limit_train_batches=3)
    assert_resumes(directory, make, kind=Validated)
    assert_resumes(directory, make, counts_steps=True)
    assert_resumes(directory, make, max_epochs=-1, max_steps=12)
    pair = assert_resumes(
        directory, lambda: [make(), Ours(Noisy(4), 2, shuffle=True, seed=1)], (5, 6, 8)
    )
    assert_no_draw_repeats(pair.seen)


@alone
def check_it_resumes_from_a_validation(directory):
    def run(**options):
        return fit(
            lambda: Ours(Noisy(), 2, shuffle=True),
            kind=Validated,
            val_check_interval=0.5,
            **options,
        )

    unbroken = run(save=saving(directory))
    for step in (6, 8):
        assert run(resume=directory / f"step={step}.ckpt").seen == unbroken.seen[step:], step


def check_a_step_that_raised_is_run_again(directory):
    makers = [lambda: Ours(Noisy(), 2, shuffle=True, seed=0), lambda: Ours(Stateful(), 2, seed=0)]
    for number, make in enumerate(makers):
        unbroken = fit(make)
        for step in (4, 5, 7) if world() == 1 else (5,):

            class Failing(Model):
                at = step

                def training_step(self, batch):
                    if self.global_step == self.at:
                        raise MemoryError
                    return super().training_step(batch)

            save = OnExceptionCheckpoint(directory, f"{number}-{step}")
            with contextlib.suppress(MemoryError):
                fit(make, [save], kind=Failing)
            resumed = fit(make, resume=save.ckpt_path)
            # Only one rank's state is saved, so on several a stream's epoch starts again.
            start = 4 if world() > 1 and number == 1 else step
            assert resumed.seen == unbroken.seen[start:], (number, step, numbers(resumed.seen))


def check_it_resumes_after_max_steps(directory):
    makers = [lambda: Ours(Noisy(), 2, shuffle=True, seed=0), lambda: Ours(Stateful(), 2, seed=0)]
    for number, make in enumerate(makers):
        first = fit(make, max_epochs=-1, max_steps=6)
        first.trainer.save_checkpoint(file := directory / f"{number}.ckpt")
        second = fit(make, resume=file, max_epochs=-1, max_steps=14)
        assert first.seen + second.seen == fit(make, max_epochs=-1, max_steps=14).seen


@on_two_ranks
def check_datapipes_are_sharded_over_the_ranks(_):
    def make(kind):
        pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(16))
        return kind(pipe.shuffle().sharding_filter(), 2, num_workers=2)

    orders = []
    for kind in (Ours, Torchs):
        seed_everything(torch.distributed.get_rank())
        orders.append(torch.cat(list(make(kind))).tolist())
    assert orders[0] == orders[1]
    assert sorted(n for part in of_all_ranks(orders[0]) for n in part) == [*range(16)]
