from unittest import mock

import accelerate
import pytest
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
    seed_everything,
    world,
)


def accelerator_with(**options):
    configuration = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=configuration)


def train(make_loader, save=None, resume=None, **options):
    """Three epochs of four batches on each rank, resumed in the way of accelerate's examples."""
    seed_everything(1 if resume else 0)
    accelerator = accelerator_with(**options)
    model = torch.nn.Linear(4, 1, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader())
    step, seen, makers = 0, [], set()
    if resume:
        accelerator.load_state(resume)
        step = int(resume.name)
    for _ in range(step // 4, 3):
        skips = step % 4 and not options.get("use_stateful_dataloader")
        for batch in accelerator.skip_first_batches(loader, step % 4) if skips else loader:
            seen.append(batch[:, :4].tolist())
            makers.update(batch[:, 4].tolist())
            optimizer.zero_grad()
            # Dropout shares the global generator with a loader that has no workers.
            accelerator.backward(model(torch.dropout(batch[:, :4], 0.5, True)).square().mean())
            optimizer.step()
            step += 1
            if save and step in (5, 6, 8):
                accelerator.save_state(save / str(step))
    accelerator.wait_for_everyone()
    return seen, next(model.parameters()).tolist(), makers


def assert_resumes(directory, make_loader, steps=(5, 8), **options):
    seen, weights, _ = train(make_loader, save=directory, **options)
    assert len(seen) == 12
    for step in steps:
        resumed = train(make_loader, resume=directory / str(step), **options)
        assert resumed[:2] == (seen[step:], weights), (step, options, numbers(resumed[0]))
    return seen


def check_our_workers_give_the_weights_of_torchs(_):
    for dataset, shuffle, options in [
        (Noisy(), True, {}),
        (Noisy(7 * world() + 1), True, {"use_seedable_sampler": True, "split_batches": True}),
        (Stateless(by_rank=False), None, {}),
        (Stateless(by_rank=False), None, {"dispatch_batches": False}),
    ]:
        ours, torchs = (
            train(lambda: kind(dataset, 2, shuffle, num_workers=2), **options)  # noqa: B023
            for kind in (Ours, Torchs)
        )
        assert ours[:2] == torchs[:2] and (ours[2], torchs[2]) == ({1}, {0})


def check_the_seed_decides_the_order_and_the_noise(directory):
    seen = assert_resumes(directory, lambda: Ours(Noisy(), 2, True, num_workers=1, seed=3))
    assert_no_draw_repeats(seen)
    unprepared = Ours(Noisy(), 2, True, seed=3)
    expected = [numbers([batch]) for _ in range(3) for batch in unprepared]
    in_turn = [numbers([batch]) for step in zip(*of_all_ranks(seen), strict=True) for batch in step]
    assert in_turn == expected


def check_it_resumes_without_a_seed(directory):
    assert_resumes(directory, lambda: Ours(Noisy(), 2, True, num_workers=2))
    assert_resumes(directory, lambda: Ours(Noisy(), 2, True))
    assert_resumes(
        directory, lambda: Ours(Noisy(), 2, True), use_seedable_sampler=True, data_seed=0
    )
    assert_resumes(directory, lambda: Ours(Noisy(), 2, True), use_stateful_dataloader=True)


def check_a_stream_resumes(directory):
    for options in [{}, {"dispatch_batches": False}, {"use_stateful_dataloader": True}]:
        seen = assert_resumes(
            directory, lambda: Ours(Stateful(by_rank=False), 2, num_workers=2), (6, 8), **options
        )
        shares = of_all_ranks(numbers(seen[:4]))
        assert sorted(n for share in shares for n in share) == [*range(8 * world())]
    assert_resumes(directory, lambda: Ours(Stateful(by_rank=False), 2))
    assert_resumes(directory, lambda: Ours(Stateless(by_rank=False), 2, seed=0))


def check_an_epoch_that_is_left_is_not_repeated(_):
    loader = accelerator_with().prepare(Ours(Noisy(), 2, True, seed=0))
    assert_no_draw_repeats([next(iter(loader)).tolist() for _ in range(3)])
    again = [loader.set_epoch(7) or next(iter(loader)).tolist() for _ in range(2)]
    assert again[0] == again[1]


@alone
def check_to_skip_a_whole_saved_epoch_leaves_the_next(directory):
    first, second = accelerator_with(), accelerator_with()
    saved, resumed = (each.prepare(Ours(Noisy(), 2, True, seed=0)) for each in (first, second))
    list(saved)
    first.save_state(directory)
    second.load_state(directory)
    rest = second.skip_first_batches(resumed, 4)
    assert (len(rest), list(rest)) == (0, [])
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(saved)))


@alone
def check_on_error_survives_and_other_loaders_are_left_alone(_):
    class Faulty(Noisy):
        def __getitem__(self, n):
            return 1 // (n != 3) * n

    accelerator = accelerator_with()
    loader = accelerator.prepare(Ours(Faulty(), 4, num_workers=1, timeout=99, on_error="skip"))
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [4, 5, 6, 7]]
    assert (loader.skipped, loader.timeout, len(loader)) == ([3], 99, 2)

    for dataset in (Noisy(), Stateless()):
        rest = list(accelerate.skip_first_batches(Ours(dataset, 2, num_workers=1), 3))
        assert numbers(rest) == [6, 7] and rest[0][0, 4]
    torchs = accelerator.prepare(Torchs(Noisy()))
    assert type(torchs) is accelerate.data_loader.DataLoaderShard
    assert type(torchs.base_dataloader) is Torchs


@alone
def check_a_version_that_does_not_fit_is_an_error(_):
    accelerator, loaders = accelerator_with(), accelerate.data_loader
    accelerator.prepare(Ours(Noisy()))
    for change in [
        mock.patch.object(accelerate, "__version__", "2.0.0"),
        mock.patch.object(loaders, "DataLoaderDispatcher", object),
        mock.patch.object(loaders, "DataLoader", Torchs),
    ]:
        with change:
            with pytest.raises(RuntimeError, match="does not fit accelerate"):
                accelerator.prepare(Ours(Noisy()))
            assert len(accelerator.prepare(Torchs(Noisy()))) == 8
