from functools import partial

import torch
import transformers.trainer
from checks import Noisy, Ours, Stateless, Torchs, assert_no_draw_repeats, numbers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def as_tokens(samples):
    rows = torch.stack(samples)
    tokens = (rows[:, :4] * 16).long() % 17
    return {"input_ids": tokens, "labels": tokens, "rows": rows}


class Recording(Trainer):
    def training_step(self, model, inputs, *args):
        rows = inputs.pop("rows")
        self.seen.append(rows[:, :4].tolist())
        self.makers.update(rows[:, 4].tolist())
        return super().training_step(model, inputs, *args)


def train(loader, dataset, directory, resume=None, workers=2, save_steps=99):
    """Three epochs of four batches on each rank."""
    transformers.trainer.DataLoader = loader
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=17, n_positions=4, n_embd=8, n_layer=1, n_head=1))
    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        max_steps=12,
        per_device_train_batch_size=2,
        dataloader_num_workers=workers,
        save_steps=save_steps,
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        remove_unused_columns=False,
    )
    trainer = Recording(model, arguments, as_tokens, dataset)
    trainer.seen, trainer.makers = [], set()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume and str(directory / f"checkpoint-{resume}"))
    return trainer.seen, [each.tolist() for each in model.parameters()], trainer.makers


def check_our_workers_give_the_weights_of_torchs(directory):
    for dataset in (Noisy(), Stateless(by_rank=False)):
        ours, torchs = (train(kind, dataset, directory) for kind in (Ours, Torchs))
        assert ours[:2] == torchs[:2] and (ours[2], torchs[2]) == ({1}, {0})


def check_with_a_seed_a_resumed_run_equals_an_unbroken_one(directory):
    seeded = partial(Ours, seed=0)
    seen, weights, _ = train(seeded, Noisy(), directory, save_steps=2)
    assert_no_draw_repeats(seen)
    for step in (6, 8):
        resumed = train(seeded, Noisy(), directory, step, workers=1)
        assert resumed == (seen[step:], weights, {1}), (step, numbers(resumed[0]))


def check_without_a_seed_it_resumes_as_torchs_loader_does(directory):
    train(Ours, Noisy(), directory, workers=1, save_steps=5)
    ours, torchs = (train(kind, Noisy(), directory, 5) for kind in (Ours, Torchs))
    assert ours[:2] == torchs[:2] and len(ours[0]) == 7
