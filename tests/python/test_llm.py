"""The Python interface, and that a request's answer does not depend on its batch."""

import asyncio
import gc
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch

from checkpoints import edit_json, make_tokenizer, random_tokens, write_checkpoint
from comparisons import check_against_solo, greedy, log_softmax
from vdcores import LLM, AsyncLLM, DeviceError, InputError, SamplingParams

USER = [{"role": "user", "content": "What is the capital of France?"}]
# Around the edges of pages of any size up to 128.
PROMPTS = [random_tokens(n, n) for n in (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)]


def load(folder, device, **options):
    return LLM(folder, device=device, poison_buffers=True, **{"kv_cache_tokens": 8192} | options)


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    llm = load(tiny_model, device)
    yield llm
    assert llm._model.engine.stats().pages_used == 0


def test_the_real_model_answers(real_model, device):
    llm = load(real_model, device)
    (result,) = llm.chat(USER, SamplingParams(max_tokens=40))
    assert "Paris" in result.outputs[0].text
    assert (result.outputs[0].finish_reason, result.outputs[0].token_ids[-1]) == ("stop", 2)


def test_a_mixed_batch_matches_solo_references(llm, tiny_model, device):
    lengths = [5 + 3 * i for i in range(len(PROMPTS))]
    results = llm.generate(PROMPTS, [greedy(length) for length in lengths])
    assert [len(result.outputs[0].token_ids) for result in results] == lengths
    check_against_solo(results, tiny_model, device)


@pytest.mark.gpu
def test_a_context_of_128k_among_short_ones(tiny_model, tmp_path):
    limit = 131072
    folder = write_checkpoint(
        tmp_path / "long", "llama", max_position_embeddings=limit, num_key_value_heads=4
    )
    shutil.copy(tiny_model / "tokenizer.json", folder)
    # Attention must be sharp, or its average over so many values would vanish under the tolerance.
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name: 2.5 * weight if "q_proj" in name else weight for name, weight in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    llm = load(folder, "cuda", kv_cache_tokens=2 * limit)
    results = llm.generate([*PROMPTS[:3], random_tokens(limit - 16, 0)], greedy(16))
    check_against_solo(results, folder, "cuda")


def test_chunked_prompts_and_a_queue(tiny_model, device):
    llm = load(tiny_model, device, max_num_seqs=3, max_num_batched_tokens=24)
    check_against_solo(llm.generate(PROMPTS, greedy(12)), tiny_model, device)


def test_a_wide_batch(tiny_model, device):
    prompts = [random_tokens(1 + i % 7, i) for i in range(70)]
    results = load(tiny_model, device, max_num_seqs=70).generate(prompts, greedy(6))
    check_against_solo(results, tiny_model, device)


def test_requests_that_overfill_the_pool_all_finish(tiny_model, device):
    llm = load(tiny_model, device, kv_cache_tokens=512, max_model_len=512)
    results = llm.generate(PROMPTS[:4], greedy(200))
    assert llm._model.engine.stats().preemptions > 0
    assert llm._model.engine.stats().pages_used == 0
    check_against_solo(results, tiny_model, device)


def test_a_reused_prefix(llm, tiny_model, device):
    shared = random_tokens(256, 1)
    llm.generate(shared, greedy(1))
    results = llm.generate([shared, [*shared, 7], shared[:200] + PROMPTS[3]], greedy(10))
    assert all(result.num_cached_tokens >= 128 for result in results)
    check_against_solo(results, tiny_model, device)


def test_adapters_share_a_batch_but_no_kv(tiny_model, tiny_adapter, device):
    llm = load(tiny_model, device, adapters={"tuned": tiny_adapter})
    llm.generate(PROMPTS[-1], greedy(1))
    base, tuned = llm.generate([PROMPTS[-1]] * 2, greedy(12), adapter=[None, "tuned"])
    assert tuned.num_cached_tokens == 0 < base.num_cached_tokens
    check_against_solo([base], tiny_model, device)
    check_against_solo([tuned], tiny_model, device, tiny_adapter)
    llm.unload_adapter("tuned")
    with pytest.raises(InputError, match="tuned"):
        llm.generate("a", adapter="tuned")
    with pytest.raises(InputError, match="must be the name"):
        llm.generate("a", adapter=tiny_adapter)
    with pytest.raises(InputError, match="must map names"):
        load(tiny_model, device, adapters=[tiny_adapter])


@pytest.mark.parametrize(("device_fault", "kind"), [(True, DeviceError), (False, InputError)])
def test_a_failed_request_says_whose_fault_it_was(device_fault, kind, tiny_model):
    model, errors = load(tiny_model, "cpu")._model, []
    (request_id,) = model.start(model.prepare([5], greedy(1), None), errors.append).choices
    model.deliver(
        [
            SimpleNamespace(
                request_id=request_id,
                token=None,
                finish_reason="error",
                error="why",
                device_fault=device_fault,
            )
        ]
    )
    assert [isinstance(error, kind) for error in errors] == [True]


def test_a_bad_request_is_refused_alone(llm):
    prompts = [[], [5] * 2000, [5, 509], "word " * 100_000, [5]]
    *refused, good = llm.generate(prompts, greedy(3), return_errors=True)
    for result, cause in zip(refused, ["empty", "max_model_len", "509", "too long"], strict=True):
        assert cause in str(result.error)
    assert len(good.outputs[0].token_ids) == 3
    with pytest.raises(InputError, match=r"prompt 1: .*empty"):
        llm.generate([[5], []])


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"top_k": 1.5},
        {"seed": 2**64},
        {"temperature": float("nan")},
        {"stop": [1]},
        {"n": None},
        {"logprobs": 21},
        {"json_schema": "{}"},
        {"ignore_eos": 1},
        {"top_p": True},
        {"max_tokens": "3"},
        {"cache_salt": "\ud800"},
        {"logit_bias": {"x": 1}},
        {"min_tokens": 3, "max_tokens": 2},
        {"truncate_prompt_tokens": 0},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"structural_tag": "{}"}},
    ],
)
def test_bad_params_are_refused_by_name(options):
    with pytest.raises(InputError, match=rf"^{next(iter(options))}\b"):
        SamplingParams(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": None, "colour": "red"}, "no option colour"),
        ({"dtype": "float16"}, "dtype can only be auto or bfloat16"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size can only be 1"),
        ({"device": 0}, "device must be a string"),
        ({"schedule": 1}, "schedule must be a string or a path"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching must be true or false"),
        ({"gpu_memory_utilization": "0.5"}, "gpu_memory_utilization must be a finite number"),
        ({"threads": "2"}, "threads must be an integer"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, cause, tiny_model):
    with pytest.raises(InputError, match=cause):
        LLM(tiny_model, **options)


def test_a_schedule_may_be_a_path(tiny_model, tmp_path, capsys):
    (tmp_path / "mine").write_text("vdcores-schedule 1\n[nothing] tile=16")
    LLM(tiny_model, device="cpu", schedule=tmp_path / "mine")
    assert "[nothing]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "prompt", "options", "cause"),
    [
        ("generate", {"prompt": "a", "multi_modal_data": {}}, {}, "multi_modal_data in a prompt"),
        ("generate", None, {}, "must be a list of token ids"),
        ("chat", USER[0], {}, "messages"),
        ("chat", USER, {"max_tokens": 3}, "no option max_tokens"),
        ("stream", USER, {"max_tokens": 3}, "no option max_tokens"),
        ("stream", "a", {"tools": []}, "tools needs a conversation"),
    ],
)
def test_a_bad_call_is_refused_by_name(method, prompt, options, cause, tiny_model):
    with pytest.raises(InputError, match=cause):
        getattr(load(tiny_model, "cpu"), method)(prompt, **options)


def test_numpys_numbers_are_numbers():
    params = SamplingParams(top_k=np.int64(3), top_p=np.float32(0.5), n=2.0, stop_token_ids=np.arange(2))
    assert (params.top_k, params.top_p, params.n, params.stop_token_ids) == (3, 0.5, 2, [0, 1])


def test_none_means_the_default(tiny_model):
    llm, nones = load(tiny_model, "cpu"), dict.fromkeys(["stop", "stop_token_ids", "logit_bias"])
    (given,) = llm.chat(USER, greedy(3, **nones), tools=None, tool_choice=None, parallel_tool_calls=None)
    check_against_solo([given], tiny_model, "cpu")


def test_a_seed_does_not_depend_on_neighbours(llm):
    seeded = SamplingParams(max_tokens=8, temperature=1, seed=3, ignore_eos=True)
    draws = []
    for seed in (4, 5):
        neighbour = SamplingParams(max_tokens=8, temperature=1, seed=seed, ignore_eos=True)
        draws.append([r.outputs[0].token_ids for r in llm.generate([[5]] * 2, [neighbour, seeded])])
    assert draws[0][1] == draws[1][1]
    assert draws[0][0] != draws[1][0]


def test_draws_follow_the_distribution_within_the_tokenizer(llm):
    drawable = make_tokenizer().get_vocab_size()
    params = [SamplingParams(n=100, max_tokens=1, temperature=0.8, seed=s) for s in range(20)]
    drawn = [o.token_ids[0] for r in llm.generate([[5, 6]] * 20, params) for o in r.outputs]
    assert max(drawn) < drawable < llm._model.engine.info.vocab_size
    expected = np.exp(log_softmax(llm._model.engine.logits([[5, 6]], 2)[0][-1, :drawable] / 0.8)) * 2000
    counts = np.bincount(drawn, minlength=drawable)
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()


def test_any_listed_end_token_stops(llm, tiny_model, device, tmp_path):
    tokens = llm.generate([5, 6], greedy(6))[0].outputs[0].token_ids
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[2, tokens[3]])
    output = load(folder, device).generate([5, 6])[0].outputs[0]
    assert output.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert output.finish_reason == "stop"
    assert output.text == make_tokenizer().decode(output.token_ids[:-1])


def test_a_template_that_writes_bos_gives_one(tiny_model, tmp_path):
    (tmp_path / "template").write_text("{{ bos_token }}{{ messages[0].content }}")
    llm = LLM(tiny_model, device="cpu", chat_template=tmp_path / "template")
    for result in llm.chat(USER, greedy(1)) + llm.generate(USER[0]["content"], greedy(1)):
        assert result.prompt_token_ids == make_tokenizer().encode(USER[0]["content"]).ids


def test_streams_add_up_and_stop_at_a_string(llm):
    text = llm.generate("the", greedy(40))[0].outputs[0].text
    assert "".join(delta.text for delta in llm.stream("the", greedy(40))) == text
    stop = text[10:14]
    deltas = list(llm.stream("the", greedy(40, stop=stop)))
    assert "".join(delta.text for delta in deltas) == text[: text.index(stop)]
    assert deltas[-1].finish_reason == "stop"


def test_a_dropped_stream_frees_its_pages(llm):
    stream = llm.stream(USER, greedy(500))
    next(stream)
    assert llm._model.engine.stats().pages_used > 0
    del stream
    assert llm._model.engine.stats().pages_used == 0


def test_threads_share_an_llm(llm, tiny_model, device):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, greedy(9))[0], PROMPTS))
    check_against_solo(results, tiny_model, device)


def test_async_streams_outlive_a_cancelled_one(tiny_model, device):
    llm = AsyncLLM(tiny_model, device=device, kv_cache_tokens=8192)

    async def count(length):
        return len([delta async for delta in llm.stream("the", greedy(length))])

    async def main():
        doomed = asyncio.create_task(count(1000))
        assert await count(2) == 2
        doomed.cancel()
        assert await asyncio.gather(count(5), count(30)) == [5, 30]

    asyncio.run(main())
    assert asyncio.run(count(3)) == 3
    llm.close()
    assert llm._model.engine.stats().pages_used == 0


def test_a_dropped_async_llm_is_freed(tiny_model):
    async def first_delta(llm):
        await anext(llm.stream("the", greedy(900)))

    llm = AsyncLLM(tiny_model, device="cpu")
    asyncio.run(first_delta(llm))
    model = weakref.ref(llm._model)
    del llm
    gc.collect()
    assert model() is None


def test_python_may_exit_with_an_open_async_llm(real_model):
    program = """
import asyncio, sys
from vdcores import AsyncLLM, SamplingParams
llm = AsyncLLM(sys.argv[1], device="cpu", max_model_len=512)
stream = llm.stream("One, two,", SamplingParams(ignore_eos=True))
asyncio.new_event_loop().run_until_complete(anext(stream))
"""
    done = subprocess.run([sys.executable, "-c", program, real_model], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
