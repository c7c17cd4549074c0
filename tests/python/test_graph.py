"""The graph API's Python side. tests/cpp/graph_api checks each operator's numbers."""

import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from vdcores import InputError
from vdcores import graph as vg


def doubler(shape, dtype="f32", device="cpu"):
    graph = vg.Graph()
    graph.output("y", graph.input("x", shape, dtype) * 2, dtype)
    return graph.compile(vg.Device(device))


def test_numpy_slices_are_read_and_written_in_place():
    array = np.arange(6 * 32, dtype=np.float32).reshape(6, 32)
    expected = array.copy()
    expected[::2, 16:23] = 2 * array[::2, 4:11]
    doubler((3, 7)).run(x=array[::2, 4:11], y=array[::2, 16:23])
    assert np.array_equal(array, expected)


def test_results_leave_by_dlpack_and_outlive_their_program():
    x = np.ones((2, 8), np.float32)
    x.flags.writeable = False
    result = doubler((2, 8))(x=x)["y"]
    first, second = np.from_dlpack(result), torch.from_dlpack(result)
    del result
    gc.collect()
    second += 1
    assert np.array_equal(first, 3 * x)


def test_numpy_takes_a_result_as_an_array():
    result = doubler((2, 8))(x=np.ones((2, 8), np.float32))["y"]
    assert np.array_equal(np.asarray(result, np.float64), np.full((2, 8), 2))
    assert np.shares_memory(np.asarray(result), np.from_dlpack(result))
    assert not np.shares_memory(np.array(result), np.from_dlpack(result))


@pytest.mark.parametrize("method", ["run", "trace", "__call__"])
def test_a_run_takes_only_keywords(method):
    run, tensors = getattr(doubler((2, 8)), method), {name: np.ones((2, 8), np.float32) for name in "xy"}
    run(sequences=(), stream=None, **tensors)
    with pytest.raises(TypeError):
        run((), **tensors)


def test_threads_that_cannot_start_are_an_error():
    program = """
import resource
from vdcores import graph as vg
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
vg.Device("cpu", threads=1024)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "of 1024 threads could be started" in done.stderr) == (1, True), done.stderr


def test_bf16_tensors_of_torch(device):
    x = torch.randn(5, 64, device=device).bfloat16()[:, 8:40]
    assert torch.equal(torch.from_dlpack(doubler((5, 32), "bf16", device)(x=x)["y"]), 2 * x)


def test_attention_written_out_matches_torch(device):
    torch.manual_seed(0)
    table, gain = torch.randn(50, 32, device=device), torch.rand(32, device=device) + 0.5
    picks = torch.randint(50, (12,), dtype=torch.int32, device=device)
    graph = vg.Graph()
    gains = graph.constant("gain", gain)
    x = vg.layer_norm(vg.gather(graph.constant("table", table), graph.input("picks", (1, 12), "i32")), gains)
    mixed = vg.softmax(vg.matmul(x, x, transpose_b=True) / 16) @ vg.map("gelu", x)
    graph.output("y", -vg.rms_norm(1 - vg.map("maximum", mixed, 0) + vg.reduce("mean", x, axis=0), gains))
    y = torch.from_dlpack(graph.compile(vg.Device(device))(picks=picks)["y"])

    F = torch.nn.functional
    x = F.layer_norm(table[picks], (32,), gain)
    expected = -F.rms_norm(1 - ((x @ x.T / 16).softmax(1) @ F.gelu(x)).relu() + x.mean(0), (32,), gain)
    torch.testing.assert_close(y, expected, atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_a_run_takes_its_turn_on_the_current_stream():
    program = doubler((8, 64), device="cuda")
    x, y = torch.zeros(8, 64, device="cuda"), torch.zeros(8, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        program.run(x=x, y=y)
        assert torch.equal(y, 2 * x) and y.all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((4, 4)), "'x' is float64"),
        (torch.zeros(4, 4, dtype=torch.int64), "'x' is torch.int64"),
        (np.zeros((4, 4), np.float32).T, "the elements of a row of 'x' are 4 apart"),
        (torch.zeros(4).expand(4, 4), "'x' repeats one row"),
        (np.zeros((4, 4), np.float32)[::-1], "overlap or go backwards"),
        (np.zeros((4, 5), np.float32)[:, :4], "the rows of 'x' are 20 bytes apart"),
        (np.zeros((1, 4, 4), np.float32), "'x' has 3 dimensions"),
        (np.zeros((0, 4), np.float32), "'x' is 0 x 4"),
        ([[0.0] * 4] * 4, "'x' is a list that DLPack cannot export"),
    ],
)
def test_what_needs_a_copy_is_refused_by_name(x, message):
    with pytest.raises(InputError, match=message):
        doubler((4, 4))(x=x)


def test_what_is_copied_anyway_may_have_any_strides(device):
    target, numbers = vg.Device(device), np.arange(15, dtype=np.float32).reshape(3, 5)
    for array in (
        numbers.T,
        numbers[::-1],
        numbers[:, ::2],
        numbers[:, 1],
        np.broadcast_to(numbers[0], (3, 5)),
    ):
        assert np.array_equal(torch.from_dlpack(target.upload(array)).cpu(), np.atleast_2d(array))

    graph, columns = vg.Graph(), torch.randn(16, 32, device=device).bfloat16()
    graph.output("y", vg.linear(graph.input("x", (16, 16)), graph.constant("w", target.pack(columns.T))))
    y = graph.compile(target)(x=torch.eye(16, device=device))["y"]
    assert torch.equal(torch.from_dlpack(y), columns.float())


@pytest.mark.parametrize("outputs", [1, 5])
def test_a_value_may_be_read_in_every_form_and_be_several_outputs(outputs, device):
    target, graph, x = vg.Device(device), vg.Graph(), torch.randn(4, 32, device=device)
    value = graph.input("x", (4, 32)) * 2
    graph.output("p", vg.softmax(value))
    graph.output("normed", vg.rms_norm(value, graph.constant("gain", x[0])))
    graph.output("gram", vg.matmul(value, value, transpose_b=True))
    for index in range(outputs):
        graph.output(f"y{index}", value)
    assert "y0.copy" in graph.inspect("h100")
    results = graph.compile(target)(x=x)
    assert all(torch.equal(torch.from_dlpack(results[f"y{index}"]), 2 * x) for index in range(outputs))


def test_a_shape_is_read_as_an_array_is():
    x = torch.randn(5)
    assert torch.equal(torch.from_dlpack(doubler(x.shape)(x=x)["y"])[0], 2 * x)
    assert vg.Device("cpu").allocate([5]).shape == (1, 5)
    with pytest.raises(InputError, match="'x' has 3 dimensions"):
        doubler((2, 3, 4))


def test_python_mistakes_are_caught_where_they_are_made():
    graph = vg.Graph()
    x = graph.input("x", (2, 4))
    with pytest.raises(InputError, match="'stream' is an option of a run"):
        graph.input("stream", (2, 4))
    with pytest.raises(InputError, match="'sequences' is an option of a run"):
        graph.output("sequences", x)
    with pytest.raises(TypeError):
        np.ones((2, 4), np.float32) * x
    assert (np.float32(2) * x).shape == (x * np.float32(2)).shape == (2, 4)


def test_values_slice_compare_and_follow_each_runs_rows(device):
    target, graph = vg.Device(device), vg.Graph()
    table, total = torch.randn(8, 12, device=device), torch.zeros(1, 4, device=device)
    x, kept = graph.input("x", (None, 8)), graph.state("total", total)
    largest, columns = vg.top_k(x, 2)
    rows = vg.reshape(vg.gather(graph.constant("table", table).T[-4:].T, columns), (-1, 8))
    graph.output("y", vg.concat([vg.where(x > 0, x, -1)[:, 1:7], largest, rows]))
    graph.update(kept, kept + vg.reduce("sum", x, axis=0)[:, :4])
    assert (x.shape, rows.shape) == ((-1, 8), (-1, 8))
    assert "x: rows x 8 = input(f32)" in graph.listing()
    with pytest.raises(InputError, match="cannot have a step"):
        x[:, ::2]
    with pytest.raises(TypeError, match="choose with `where`"):
        max(x, 0)

    program, batches = graph.compile(target), [torch.randn(count, 8, device=device) for count in (3, 12)]
    for given in batches:
        best = given.topk(2)
        parts = given.where(given > 0, -1)[:, 1:7], best.values, table[best.indices, -4:].flatten(1)
        assert torch.equal(torch.from_dlpack(program(x=given)["y"]), torch.cat(parts, 1))
    torch.testing.assert_close(total[0], torch.cat(batches).sum(0)[:4])


@pytest.mark.gpu
def test_a_consumer_on_another_stream_waits_for_the_run():
    program, x = doubler((8, 64), device="cuda"), torch.ones(8, 64, device="cuda")
    y = vg.Device("cuda").allocate((8, 64))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        program.run(x=x, y=y)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(torch.from_dlpack(y), 2 * x)


def test_a_weight_of_one_row_is_a_gain_or_a_matrix():
    graph, x, row = vg.Graph(), torch.ones(2, 16), torch.arange(16.0)
    weight = graph.weight("w", row)
    graph.output("y", vg.linear(graph.input("x", (2, 16)) * weight, weight))
    y = graph.compile(vg.Device("cpu", 1))(x=x)["y"]
    assert torch.equal(torch.from_dlpack(y), (row @ row).expand(2, 1))


@pytest.mark.parametrize("shape", [(5, 16), (70, 400)])
def test_any_operator_reads_a_weight(shape, device):
    graph, weight = vg.Graph(), torch.randn(shape).bfloat16().float()
    value = graph.weight("w", weight)
    graph.output("y", value.T * 2)
    graph.output("z", vg.linear(value, value))
    results = graph.compile(vg.Device(device))()
    assert torch.equal(torch.from_dlpack(results["y"]).cpu(), weight.T * 2)
    torch.testing.assert_close(torch.from_dlpack(results["z"]).cpu(), weight @ weight.T, rtol=0, atol=1e-3)


@pytest.mark.parametrize("widths", [(8, 1), (1, 8)])
def test_a_gate_may_broadcast(widths):
    graph, x = vg.Graph(), torch.randn(3, 16).bfloat16().float()
    weights = [torch.randn(width, 16).bfloat16().float() for width in widths]
    given = graph.input("x", x.shape)
    gate, up = (vg.linear(given, graph.weight(f"w{len(weight)}", weight)) for weight in weights)
    graph.output("y", vg.map("silu", gate) * up)
    y = torch.from_dlpack(graph.compile(vg.Device("cpu", 1))(x=x)["y"])
    expected = torch.nn.functional.silu(x @ weights[0].T) * (x @ weights[1].T)
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)


def test_equality_finds_a_value_and_is_no_number():
    x = vg.Graph().input("x", (2, 4))
    top = vg.reduce("max", x)
    assert ([None, top, x].index(x), {x: 1, top: 2}[top]) == (2, 2)
    assert x != top
    for mask in (x == top, x != 0):
        with pytest.raises(TypeError):
            x * mask


def test_computed_indices_must_fit_their_table():
    graph = vg.Graph()
    scores, table = graph.input("scores", (None, 9)), graph.input("table", (8, 4))
    for indices in (vg.argmax(scores), vg.top_k(scores, 2)[1]):
        with pytest.raises(InputError, match="chooses among 9 columns, but 'table' has only 8 rows"):
            vg.gather(table, indices)


def test_a_stream_is_checked():
    tensor = vg.Device("cpu", 1).allocate((1, 4))
    for stream in (None, -1):
        tensor.__dlpack__(stream=stream)
    with pytest.raises(InputError, match="a stream is None, -1 or"):
        tensor.__dlpack__(stream="mine")


def test_a_schedule_changes_the_listing_and_not_the_result(device, tmp_path):
    x = torch.randn(40, 64, device=device)
    graph = vg.Graph()
    graph.output("y", vg.softmax(vg.map("tanh", graph.input("x", (40, 64)), name="squash"), name="p"))
    file = tmp_path / "apart.schedule"
    file.write_text("vdcores-schedule 1\n[squash] sms=0\n[p] sms=1\n")
    assert graph.inspect() != graph.inspect("h100", "local_links=0") != graph.inspect("h100", file)
    target = vg.Device(device, threads=2)
    usual = torch.from_dlpack(graph.compile(target)(x=x)["y"])
    assert torch.equal(torch.from_dlpack(graph.compile(target, "local_links=0")(x=x)["y"]), usual)

    y = torch.empty_like(x)
    profile = graph.compile(target, file).trace(x=x, y=y)
    torch.testing.assert_close(y, usual)
    assert "squash" in profile.summary and "squash" in profile.svg
    assert any(
        "squash" in event.get("name", "") for event in json.loads(profile.perfetto_json)["traceEvents"]
    )
    with pytest.raises(InputError, match=r"\[sqash\] matches no operator"):
        graph.compile(target, "[sqash] sms=0")


def test_attention_narrows_only_the_product_that_feeds_it():
    cpu, graph = vg.Device("cpu", 1), vg.Graph()
    x = graph.input("x", (8, 64), "bf16")

    def product(name, rows):
        return vg.linear(x, graph.constant(f"{name}.w", cpu.pack(np.zeros((rows, 64), "f"))), name=name)

    qkv = product("qkv", 3 * 8 * 64)
    graph.output("other", product("unrelated", 8192))
    cache = graph.constant("cache", cpu.kv_cache(16, 8, 64))
    turns = graph.constant("turns", cpu.upload(np.ones((1, 32), "f")))
    graph.output("mixed", vg.attention(qkv, cache, turns, heads=8, kv_heads=8))
    assert " unrelated\n" in graph.inspect("h100", "", [131])


def product_with(weight, x, quantization, device):
    graph = vg.Graph()
    stored = graph.weight("w", weight, quantization=quantization)
    graph.output("y", vg.linear(graph.input("x", x.shape), stored))
    opened = vg.Device(device)
    return torch.from_dlpack(graph.compile(opened)(x=opened.upload(x))["y"]).cpu()


@pytest.mark.parametrize("rows", [1, 20])
def test_a_weight_is_held_in_the_format_that_it_asks_for(rows, device):
    torch.manual_seed(0)
    weight, x = torch.randn(40, 208).bfloat16().float(), torch.eye(208)[:rows].contiguous()
    weight[3, 0] = 1.5 * 2.0**-30
    assert torch.equal(product_with(weight, x, "none", device), weight.T[:rows])

    packed = product_with(weight, x, "packed12", device)
    assert packed[0, 3] == 0 and torch.allclose(packed, weight.T[:rows], rtol=0, atol=2.0**-20)

    scales = weight.abs().amax(1, keepdim=True) / 448
    rounded = (weight / scales).to(torch.float8_e4m3fn).float() * scales
    assert torch.allclose(product_with(weight, x, "fp8", device), rounded.T[:rows], rtol=2.0**-8)

    weight[3, 100] = 2.0**24  # packed12 would lose the rest of this row
    assert torch.equal(product_with(weight, x, "packed12", device), weight.T[:rows])

    weight[3, 0] = torch.inf  # fp8 has no scale for this row
    assert product_with(weight, x, "fp8", device)[0, 3] == torch.inf


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("format", "group"),
    [("fp8_blocks", 128), ("int4", 128), ("int4_by_32", 32), ("mxfp4", 32), ("nvfp4", 16)],
)
def test_a_weight_is_rounded_by_groups(format, group, rows, device):
    torch.manual_seed(0)
    # Groups differ in size, the last is short, and one row is zero.
    weight = (torch.randn(40, 208) * torch.rand(40, 13).repeat_interleave(16, 1)).bfloat16().float()
    weight[3] = 0
    e2m1 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
    e4m3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    of_row = weight.abs().amax(1, keepdim=True).clamp(min=1e-20) / 6 / 448
    levels = []
    for part in weight.split(group, 1):
        least, most = part.amin(1, keepdim=True).clamp(max=0), part.amax(1, keepdim=True).clamp(min=1e-20)
        step = (most - least) / 15 if "int4" in format else torch.maximum(-least, most) / 6
        grid = {
            "fp8": e4m3 * step * 6 / 448,
            "int4": (torch.arange(16) - (-least / step).round()) * step,
            "mxfp4": e2m1 * step.log2().ceil().exp2(),
            "nvfp4": e2m1 * (step / of_row).to(torch.float8_e4m3fn).float() * of_row,
        }[format.partition("_")[0]]
        levels.append(grid[:, None].expand(-1, part.shape[1], -1))
    levels = torch.cat(levels, 1)

    columns = torch.linspace(207, 0, rows).long()
    held = product_with(weight, torch.eye(208)[columns], format, device).T
    weight, levels, slack = weight[:, columns], levels[:, columns], 2.0**-8 * held.abs() + 1e-20
    assert ((held[..., None] - levels).abs().amin(2) <= slack).all()
    assert ((held - weight).abs() <= (weight[..., None] - levels).abs().amin(2) + slack).all()


def test_a_format_is_refused_where_it_cannot_be_had():
    graph, ones = vg.Graph(), np.ones((16, 32), np.float32)
    with pytest.raises(InputError, match=r"must be one of none, packed12, .*, nvfp4, not 'awq'"):
        graph.weight("w", ones, quantization="awq")
    with pytest.raises(InputError, match="'w' holds a number that is not finite"):
        product_with(ones * np.inf, ones, "int4", "cpu")
    graph.output(
        "y", vg.gather(graph.weight("w", ones, quantization="fp8"), vg.argmax(graph.input("x", (2, 16))))
    )
    with pytest.raises(InputError, match="'w' is in fp8, so it can only be"):
        graph.compile(vg.Device("cpu"))
    with pytest.raises(InputError, match="rows cannot be looked up in 'table', which is mxfp4"):
        vg.gather(graph.weight("table", ones, quantization="mxfp4"), graph.input("ids", (1, 2), "i32"))
