"""Our sampler, against one call of `generate` for each query. Loading and one warm-up query are not timed."""

from collections.abc import Iterator

import torch

from stt_lib.models.kernels import disable_cudnn_attention
from stt_lib.models.mllms.base import Prompt, Request
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.querying import Sampling
from tools.bench.measurement import Job, Row, measure_seconds
from tools.bench.random_models import create_random_qwen

TEXTS = ["make it night", "in the snow", "with a dog beside it", "as a pencil sketch", "seen from above", "in red"]


def measure_sampler(job: Job) -> Iterator[Row]:
    models = job.create_models(**({"mllm": job.mllm} if job.mllm else {}))
    settings, hardware = models.settings, models.hardware
    if job.random_weights:
        ours = baseline = create_random_qwen(job.temporary_directory / "qwen", hardware)
    else:
        ours, baseline = LocalMllm(settings.mllm, hardware), LocalMllm(settings.mllm, hardware)
        baseline.model = baseline.load_weights()  # without our kernels
    sampling = Sampling(settings.temperature, settings.top_k, settings.top_p, settings.max_tokens)
    items = job.copy_images(job.scale_count(6 if hardware.on_cpu else 96))
    texts = [TEXTS[index % len(TEXTS)] for index in range(len(items))]
    prompts = models.querying.build_prompts("target", image=items, text=texts)
    requests = [Request(prompt, tuple(range(settings.k))) for prompt in prompts]

    def run_ours(count: int) -> None:
        ours.clear_image_cache()
        list(ours.generate(requests[:count], sampling))

    def run_baseline(count: int) -> None:
        for prompt in prompts[:count]:
            _generate(baseline, prompt, sampling, settings.k)

    run_ours(1), run_baseline(1)
    baseline_count = 2  # its calls share nothing, so a few stand for all
    baseline_seconds, our_seconds = measure_seconds(lambda: run_baseline(baseline_count), lambda: run_ours(len(items)))
    measure = f"{settings.k} captions in {hardware.precision}, {len(items)} queries with distinct references"
    yield Row(measure, baseline_seconds / baseline_count, our_seconds / len(items), "s a query", 3)


@disable_cudnn_attention()
def _generate(mllm: LocalMllm, prompt: Prompt, sampling: Sampling, sample_count: int) -> None:
    """As in our sampler, an answer ends with its first line."""
    inputs = mllm.process_prompt(prompt)

    def has_newline(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        answers = mllm.processor.tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :])
        return torch.tensor(["\n" in answer.lstrip() for answer in answers], device=tokens.device)

    torch.manual_seed(0)
    mllm.model.generate(
        **inputs,
        do_sample=True,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        num_return_sequences=sample_count,
        max_new_tokens=sampling.max_tokens,
        stopping_criteria=[has_newline],
    )
