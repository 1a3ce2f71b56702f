"""Outside models for the tests and the benchmark, and seeded random ones. None is kept in the repository."""

import itertools
import json
import random
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from judges import normal, parse
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

ALLOW = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Attention", "GroupedMatMul"}
FLOAT = onnx.TensorProto.FLOAT
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
SENTENCES = [
    "The ferry leaves at seven.",
    "Half precision saves half of the memory that a network needs, and often doubles its speed.",
    "Why?",
    "She planted tomatoes, beans and a single row of roses along the fence.",
]


def node_tests():
    """The name, model, inputs and expected outputs of each of the onnx package's node tests."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for case in cases:
        inputs, outputs = case.data_sets[0]
        arrays = [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in inputs]
        arrays = [np.asarray(value) if isinstance(value, np.generic) else value for value in arrays]
        feeds = {info.name: array for info, array in zip(case.model.graph.input, arrays, strict=False)}
        yield case.name, case.model, feeds, list(outputs)


def light_model(name):
    """A light model with random weights in place of its constant ones, and an input. A final Softmax would hide
    errors, so it becomes an Identity."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph, generator = model.graph, np.random.default_rng(0)
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    factors = {node.input[i] for node in graph.node if node.op_type == "BatchNormalization" for i in (1, 4)}
    multiplied = {node.input[1] for node in graph.node if node.op_type == "Mul"}
    factors |= {node.input[0] for node in graph.node if node.output[0] in multiplied}
    # Residual branches start small, as they do in training, or the activations would grow with every block.
    summed = {value for node in graph.node if node.op_type == "Sum" for value in node.input}
    damped = factors & {node.input[1] for node in graph.node if node.output[0] in summed and node.input[1:]}
    weights = {tensor.name: list(tensor.dims) for tensor in graph.initializer if tensor.data_type == FLOAT}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        weights[node.output[0]] = numpy_helper.to_array(tensors[node.input[0]]).tolist()
        tensors[node.output[0]] = graph.initializer.add()
        graph.node.remove(node)
    for weight, shape in weights.items():
        array = generator.standard_normal(shape, dtype=np.float32)
        fan_in = shape[-1] if shape[0] == 1 else array[0].size
        array *= (2 / fan_in) ** 0.5 if len(shape) > 1 else 0.05
        array += 0.3 if weight in damped else weight in factors
        tensors[weight].CopyFrom(numpy_helper.from_array(array, weight))
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
    # IR version 3 lists every weight as an input, which other converters would then cast at each run.
    (image,) = [info for info in graph.input if info.name not in tensors]
    graph.input.sort(key=lambda info: info.name != image.name)
    del graph.input[1:]
    model.ir_version = 4
    return model, {image.name: normal(1, 3, 224, 224)}


def minilm():
    """The file of Xenova/all-MiniLM-L6-v2, and padded sentences for it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(name):
        place = "Xenova/all-MiniLM-L6-v2", name
        return try_to_load_from_cache(*place) or hf_hub_download(*place)

    # Every word of these sentences is a token of its own.
    vocabulary = json.loads(Path(fetch("tokenizer.json")).read_bytes())["model"]["vocab"]
    rows = [["[CLS]", *re.findall(r"\w+|\S", sentence.lower()), "[SEP]"] for sentence in SENTENCES]
    ids = np.array([[vocabulary[word] for word in row + ["[PAD]"] * (24 - len(row))] for row in rows], np.int64)
    feeds = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": 0 * ids}
    return Path(fetch("onnx/model.onnx")), feeds


def lowest_cosine(expected, actual, feeds):
    """Over the sentences' embeddings: the means of their tokens, without the padding."""
    a, b = ((out[0].astype(np.float64) * feeds["attention_mask"][..., None]).sum(1) for out in (expected, actual))
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


STATIC_STEPS = [
    "@ = MatMul($a, $b)",
    "@ = MatMul($a, w)",
    "@ = Gemm($a, w, $b)",
    "@ = Add($a, w)",
    "@ = Mul($a, $b)",
    "@ = Max($a, $b)",
    "@ = Relu($a)",
    "@ = Tanh($a)",
    "@ = Sin($a)",
    "@ = Transpose($a)",
    "@ = Softmax($a)",
    "@m = ReduceMean($a) @ = Sub($b, @m)",
    "@c = Constant<value_float = 0.5>() @ = Mul($a, @c)",
    "@s = Shape($a) @ = Reshape($b, @s)",
    "@h = Cast<to = 10>($a) @ = Cast<to = 1>(@h)",
]
DYNAMIC_STEPS = [
    "@i = NonZero(x) @t = Transpose(@i) @g = GatherND($a, @t) @m = ReduceMax(@g) @ = Sub($b, @m)",
    "@u = Unique(x) @m = ReduceMin(@u) @ = Max($a, @m)",
    "@r = Reshape($a, size) @ = Neg(@r)",
    "@ = If(flag) <then_branch = t() => (float[4,4] @t) {@t = Add($a, w)},"
    " else_branch = e() => (float[4,4] @e) {@e = Neg($b)}>",
]


def random_model(seed):
    """Twenty steps on 4 by 4 matrices, some of them dynamic, and inputs for them."""
    dice = random.Random(seed)
    values, lines = ["x"], []
    for step in range(20):
        line = dice.choice(DYNAMIC_STEPS if step == 10 or dice.random() < 0.1 else STATIC_STEPS)
        lines.append(line.replace("$a", dice.choice(values[-3:])).replace("$b", dice.choice(values)))
        lines[-1] = lines[-1].replace("@", f"v{step}")
        values.append(f"v{step}")
    outputs = ", ".join(f"float[4,4] {name}" for name in [*dice.sample(values[1:-1], 2), values[-1]])
    text = f"g(float[4,4] x, int64[2] size, bool flag) => ({outputs}) {{ {' '.join(lines)} }}"
    model = parse(text, ir_version=9 + seed % 2, w=normal(4, 4, seed=seed + 1) / 3)
    feeds = {"x": normal(4, 4, seed=seed) / 3, "size": np.array([4, 4]), "flag": np.array(dice.random() < 0.5)}
    feeds["x"].flat[dice.sample(range(16), 5)] = 0
    return (onnx.shape_inference.infer_shapes(model) if seed % 3 else model), feeds


def random_nested_model(seed):
    """Steps on 4 by 4 matrices, in branches, loops and functions that nest two deep, and inputs for them."""
    dice, names, functions = random.Random(seed), map("v{}".format, itertools.count()), []

    def steps(values, depth):
        """Their text, and the last one's value."""
        values, text = list(values), ""
        for _ in range(4):
            name, line = next(names), dice.choice(STATIC_STEPS)
            kind = dice.choice(["step", "step", "If", "Loop", "call"]) if depth < 2 else "step"
            if kind == "If":
                branches = ["b() => (float[4,4] {1}) {{{0}}}".format(*steps(values, depth + 1)) for _ in range(2)]
                line = f"@ = If(c) <then_branch = {branches[0]}, else_branch = {branches[1]}>"
            elif kind == "Loop":
                inside, last = steps([*values, f"{name}s"], depth + 1)
                ends = f"l(int64 @i, bool @go, float[4,4] @s) => (bool @on, float[4,4] {last})"
                body = f"{ends} {{@on = Identity(@go) {inside}}}"
                line = f"@n = Constant<value = int64 {{2}}>() @ = Loop(@n, c, $a) <body = {body}>"
            elif kind == "call":
                inside, last = steps(["a"], depth + 1)
                functions.append(
                    f'<domain: "m", opset_import: ["": 18, "m": 1]> F{name}(a, w, c) => ({last}) {{{inside}}}'
                )
                line = "@h = m.F@($a, w, c) @ = m.F@(@h, w, c)"
            text += " " + line.replace("$a", values[-1]).replace("$b", dice.choice(values)).replace("@", name)
            values.append(name)
        # Without this ending, products of products would fade to nothing or overflow.
        return f"{text} {name}sum = Add({name}, w) {name}end = Softmax({name}sum)", f"{name}end"

    text, last = steps(["x"], 0)
    text = f"g(float[4,4] x, bool c) => (float[4,4] y) {{{text} y = MatMul({last}, w)}} {' '.join(functions)}"
    model = parse(text, ir_version=9 + seed % 2, imports=', "m": 1', w=normal(4, 4, seed=seed + 1) / 3)
    feeds = {"x": normal(4, 4, seed=seed) / 3, "c": np.array(True)}
    return (onnx.shape_inference.infer_shapes(model) if seed % 3 else model), feeds
