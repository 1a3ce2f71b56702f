"""`onnx convert` on control-flow bodies and local functions."""

import numpy as np
import onnx
from corpus import random_nested_model
from judges import Case, bits, error, evaluate, normal, parse, run, types_of
from onnx import helper

X, W = normal(4, 4), normal(4, 4, seed=1) / 2
ENDS = "g(float[4,4] x, bool c) => (float[4,4] y)"
FUNCTION = '<domain: "m", opset_import: ["": 18, "m": 1]> '
PRODUCTS = FUNCTION + "F(a, v) => (b) {m = MatMul(a, v) r = Relu(m) b = MatMul(r, v)}"


def choice(then, otherwise="e = Neg(x)", output="y"):
    branches = f"then_branch = t() => (float[4,4] t) {{{then}}}, else_branch = e() => (float[4,4] e) {{{otherwise}}}"
    return f"{output} = If(c) <{branches}>"


def loop(nodes):
    body = f"l(int64 i, bool go, float[4,4] a) => (bool on, float[4,4] b) {{on = Identity(go) {nodes}}}"
    return f"n = Constant<value = int64 {{3}}>() y = Loop(n, c, x) <body = {body}>"


def model_of(nodes, functions="", **weights):
    return parse(f"{ENDS} {{{nodes}}} {functions}", ir_version=10, imports=', "m": 1', **({"w": W} | weights))


def operations(scope):
    return " ".join(node.op_type for node in scope.node)


class Bodies(Case):
    def agrees(self, model, *options, x=X, tolerance=4e-3):
        """Converts, has every judge look at both branches, and returns how many products are lowered."""
        self.result = self.apply("convert", model, *options)
        lines = self.summary.splitlines()
        lowered = sum(int(line.split()[0]) for line in lines if "float16, is on the allow list" in line)
        for feeds in ({"x": x, "c": np.array(taken)} for taken in (True, False)):
            expected = run(model, feeds)
            self.assertLess(error(expected, run(self.result, feeds)), tolerance)
            self.assertLess(error(expected, evaluate(self.result, feeds)), tolerance)
        self.succeed("convert", self.target, self.source, *options)
        self.assertEqual(self.source.read_bytes(), self.target.read_bytes(), "a second run changed the model")
        return lowered

    def test_branches_share_the_weights_outside_which_are_stored_low(self):
        model = model_of(choice("m = MatMul(x, w) t = MatMul(m, w)", "m = MatMul(w, x) e = Relu(m)"))
        self.assertEqual(self.agrees(onnx.shape_inference.infer_shapes(model)), 3)
        self.assertEqual(types_of(self.result)["w"], "float16")
        self.assertEqual(operations(self.result.graph), "Cast If")
        self.assertEqual(operations(self.result.graph.node[1].attribute[0].g), "MatMul MatMul Cast")

    def test_a_loop_and_a_scan_keep_their_state_in_float(self):
        scan = "y = Scan<num_scan_inputs = 1, body = s(float[4] a) => (float[4] b) {b = MatMul(a, w)}>(x)"
        for nodes in [loop("b = MatMul(a, w)"), scan]:
            self.assertEqual(self.agrees(model_of(nodes)), 1)
            self.assertEqual(types_of(self.result)["w"], "float16")
            self.assertEqual(operations(self.result.graph.node[-1].attribute[-1].g)[-16:], "Cast MatMul Cast")

    def test_a_body_has_its_own_constants_and_bodies(self):
        inner = "k = Constant<value_floats = [0.1, 0.2, 0.3, 0.4]>() " + choice(
            "t = Gemm(a, w, k)", "e = Add(a, k)", "b"
        )
        self.assertEqual(self.agrees(model_of(loop(inner))), 1)

    def test_a_function_is_lowered_with_its_declarations_and_its_callers(self):
        model = model_of(
            "h = m.G(x, w) r = m.F(h, w) y = MatMul(r, w)", PRODUCTS + FUNCTION + "G(a, v) => (b) {b = m.F(a, v)}"
        )
        model.functions[0].value_info.append(helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, [4, 4]))
        self.assertEqual(self.agrees(model), 3)
        self.assertEqual(operations(self.result.functions[0]), "Cast Cast MatMul Relu MatMul Cast")
        self.assertEqual(self.result.functions[0].value_info[0].type.tensor_type.elem_type, onnx.TensorProto.FLOAT16)

    def test_a_cast_whose_type_the_call_gives_can_be_lowered(self):
        function = FUNCTION + "F<kind>(a, v) => (b) {f = Cast<to: int = @kind>(a) b = MatMul(f, v)}"
        self.assertEqual(self.agrees(model_of("y = m.F<kind = 1>(x, w)", function)), 1)

    def test_a_function_that_only_calls_others_needs_no_standard_opset(self):
        wrapper = '<domain: "m", opset_import: ["m": 1]> G(a, v) => (b) {b = m.F(a, v)}'
        model = model_of("y = m.G(x, w)", PRODUCTS + wrapper)
        self.assertEqual(self.agrees(model), 2)
        self.assertEqual(self.result.functions[1], model.functions[1])
        self.agrees(model, "--allow", "m::F")
        self.assertEqual(operations(self.result.functions[1]), "Cast Cast F Cast")

    def test_overloads_are_told_apart(self):
        model = model_of("h = m.F(x, w) y = m.F(h, w)", PRODUCTS + FUNCTION + "F(a, v) => (b) {b = Add(a, v)}")
        model.functions[0].overload = model.graph.node[1].overload = "products"
        result = self.apply("convert", model)
        self.assertEqual([len(function.node) for function in result.functions], [6, 1])

    def test_a_function_whose_calls_differ_stays_as_it_is(self):
        doubles = "h = m.G(x, w) d = Cast<to = 11>(h) e = m.G(d, d) y = Cast<to = 1>(e)"
        for nodes, functions in [
            (doubles, PRODUCTS + FUNCTION + "G(a, v) => (b) {b = m.F(a, v)}"),
            ("h = m.G(x, w, w) y = m.G(h, w)", FUNCTION + "G(a, v, bias) => (b) {b = Gemm(a, v, bias)}"),
        ]:
            model = model_of(nodes, functions)
            self.assertEqual(self.apply("convert", model), model)
            self.assertIn("whose calls differ", self.summary)

    def test_a_large_constant_is_followed_across_every_border(self):
        masked = "s = MatMul(a, w) u = Add(s, mask) p = Softmax(u) b = MatMul(p, w)"
        by_attribute = FUNCTION + "G<fill>(a, w) => (b) {mask = Constant<value_float: float = @fill>() " + masked + "}"
        for nodes, functions, lowered in [
            (loop(masked), "", 2),
            ("h = m.G(x, w, x) y = m.G(h, w, mask)", FUNCTION + "G(a, w, mask) => (b) {" + masked + "}", 2),
            ("y = m.G<fill = -3.4e38>(x, w)", by_attribute, 2),
            ("h = m.F(x, w) y = m.F(h, large)", PRODUCTS, 0),
            (loop("m = MatMul(a, w) t = Tanh(m) b = Add(t, large)"), "", 0),
        ]:
            with self.subTest(nodes):
                model = model_of(nodes, functions, mask=np.float32(-3.4e38), large=1e5 * W)
                self.assertEqual(self.agrees(model), lowered)

    def test_a_kept_node_keeps_what_lies_inside_it(self):
        model = model_of(choice("h = m.F(x, w) t = MatMul(h, w)"), PRODUCTS)
        for name, lowered in [("y", 0), ("h", 1), ("t", 2), ("m", 2)]:
            self.assertEqual(self.agrees(model, "--keep", name), lowered)

    def test_functions_that_call_themselves_or_nest_very_deep_stay_as_they_are(self):
        chain = "".join(f"{FUNCTION} F{i}(a) => (b) {{b = m.F{i + 1}(a)}}" for i in range(5000))
        for functions in [chain, FUNCTION + "F0(a) => (b) {m = MatMul(a, a) b = m.F0(m)}"]:
            model = model_of("y = m.F0(x)", functions)
            self.source.write_bytes(model.SerializeToString())
            self.succeed("convert", self.source, self.target)
            self.assertEqual(onnx.load(self.target), model)

    def test_random_graphs_with_bodies(self):
        for seed in range(40):
            with self.subTest(seed=seed):
                model, feeds = random_nested_model(seed)
                self.assertGreater(self.agrees(model, x=feeds["x"], tolerance=2e-2), 0)
                converted = self.result
                self.assertEqual(bits(run(self.apply("partition", model), feeds)), bits(run(model, feeds)))
                self.assertLess(error(run(converted, feeds), run(self.apply("partition", converted), feeds)), 1e-2)
