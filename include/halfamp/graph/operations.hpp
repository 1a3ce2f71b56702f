// What the passes know of each operation. Names, ports and opset numbers are those of the ONNX operator set.
#pragma once

#include <halfamp/graph/types.hpp>

#include <algorithm>
#include <limits>
#include <string_view>

namespace halfamp::detail {

/// The opset of a recorded graph, which no version of ONNX holds back.
inline constexpr int newest_opset = std::numeric_limits<int>::max() - 1;
inline constexpr int no_opset = std::numeric_limits<int>::max();

/// What an operation does with one input or output. A digit stands for an output of that input's type.
namespace port {
inline constexpr char own = 'T';       // has the node's type
inline constexpr char follows = 't';   // is lowered with the node, but need not have had its type
inline constexpr char if_float = 'F';  // is lowered with the node if it is float32
inline constexpr char mask = 'M';      // as if_float; an additive mask, which often holds the lowest float
inline constexpr char any = 'A';       // gives the same result from a low value as from its float cast
inline constexpr char layout = 'L';    // only its shape is read
inline constexpr char shape = 'S';     // keeps its type; its elements decide the output's shape
// '.' keeps its type. Outputs of one type: 'f' float32, 'i' int64, 'j' int32, 'b' boolean, 'o' other, '?' unknown.
}  // namespace port

enum class op_kind : std::uint8_t {
  plain,
  carries,     // a huge input gives a huge output, as in every operation on the clear list
  multiplies,  // carries too
  cast,        // carries too
  periodic,
  constant,  // its output's data is known
  random,
  dynamic,  // the output's shape always depends on the input's elements
  foreign,  // not in the table
};

struct op_spec {
  std::string_view names;  // separated by spaces
  op_list list;
  std::string_view inputs;  // a port for each; the last one repeats
  std::string_view outputs;
  int bfloat16_since;
  op_kind kind = op_kind::plain;
  int float16_since = 1;
  int since = 1;  // of the rows that name an operation, the first that its opset has reached applies

  [[nodiscard]] constexpr char input(std::size_t i) const { return inputs[std::min(i, inputs.size() - 1)]; }
  [[nodiscard]] constexpr char output(std::size_t i) const { return outputs[std::min(i, outputs.size() - 1)]; }

  [[nodiscard]] constexpr bool carries() const {
    return list == op_list::clear || kind == op_kind::carries || kind == op_kind::multiplies || kind == op_kind::cast;
  }

  /// The opset must also have a Cast to the low type that names it by number.
  [[nodiscard]] constexpr bool supports(value_type low, int opset) const {
    return opset >= (low == value_type::float16 ? std::max(float16_since, 6) : std::max(bfloat16_since, 13));
  }
};

inline constexpr op_spec foreign_op{"", op_list::unlisted, "F", "F", 1, op_kind::foreign};

inline const op_spec& find_op(std::string_view name, int opset) {
  using enum op_list;
  using enum op_kind;
  static constexpr op_spec table[] = {
      {"MatMul Gemm", allow, "T", "T", 13},
      {"Conv ConvTranspose", allow, "T", "T", 22},
      {"Einsum", allow, "T", "T", 28},
      {"LSTM GRU RNN", allow, "TTTT.T", "T", 22},
      {"Attention", allow, "TTtMTt.", "TTtT", 23},
      {"GroupedMatMul", allow, "TT.T", "T", 29},

      {"Add Sub Sum Mean", infer, "T", "T", 13, carries},
      {"Mul", infer, "T", "T", 13, multiplies},
      {"Div Reciprocal Sqrt Erf Sigmoid Tanh Softmax LogSoftmax", infer, "T", "T", 13},
      {"Gelu GeGLU SwiGLU Swish LeakyRelu PRelu GroupNormalization", infer, "T", "T", 16},
      {"Elu Selu HardSigmoid HardSwish Mish Softplus Softsign ThresholdedRelu", infer, "T", "T", 22},
      {"AveragePool GlobalAveragePool InstanceNormalization", infer, "T", "T", 22},
      {"Celu", infer, "T", "T", 28, plain, 28},
      {"BatchNormalization", infer, "T.", "T3", 14, plain, 1, 15},
      {"BatchNormalization", infer, "TTT.", "T3", 14, plain, 1, 14},
      {"BatchNormalization", infer, "T", "T", no_opset},
      {"LayerNormalization", infer, "T", "Tf", 17},
      {"RMSNormalization", infer, "Tt", "t", 23},
      {"RotaryEmbedding", infer, "TTT.", "T", 23},
      {"Dropout", infer, "T.", "Tb", 13, carries, 1, 10},
      {"Dropout", infer, "T", "T", no_opset, carries},

      {"Exp Expm1 Log Log1p LogCumSumExp MeanVarianceNormalization LRN", deny, "T", "T", 13},
      {"LpNormalization LpPool GlobalLpPool Det", deny, "T", "T", 22},
      {"Pow", deny, "T.", "T", 13, plain, 1, 12},
      {"Pow", deny, "T", "T", no_opset},
      {"ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2", deny, "TS", "T", 13},
      {"ReduceSumSquare ReduceLogSum ReduceLogSumExp", deny, "TS", "T", 13},
      {"CumSum CumProd", deny, "T.", "T", 14, plain, 14},
      {"SoftmaxCrossEntropyLoss", deny, "T.T", "T", 13},
      {"NegativeLogLikelihoodLoss", deny, "T.T", "T", 22},

      {"Relu Abs Neg Min Max Identity Concat Flatten Transpose DepthToSpace SpaceToDepth", clear, "T", "T", 13},
      {"Clip", clear, "Tt", "T", 13},
      {"Reshape Expand Tile Slice Split Squeeze Unsqueeze ReduceMin ReduceMax CenterCropPad", clear, "TS", "T", 13},
      {"Gather GatherElements GatherND Trilu", clear, "T.", "T", 13},
      {"Pad", clear, "TSTS", "T", 13},
      {"Resize", clear, "TS", "T", 13},
      {"Upsample", clear, "TS", "T", no_opset},
      {"Where", clear, ".T", "T", 16},
      {"MaxPool GlobalMaxPool", clear, "T", "Ti", 22},
      {"ReverseSequence", clear, "T.", "T", 28},
      {"TensorScatter", clear, "TT.", "T", 24},

      {"Cast", unlisted, "A", "?", 13, cast},
      {"CastLike", unlisted, "A.", "1", 15, carries},
      {"Constant", unlisted, ".", "?", 13, constant},
      {"ConstantOfShape", unlisted, "S", "f", 20, constant},
      {"Shape Size", unlisted, "L", "i", 13},
      {"ArgMax ArgMin", unlisted, "A", "i", 13},
      {"Ceil Floor Sign Mod Hardmax CausalConvWithState", unlisted, "T", "T", 13},
      {"Sin Cos Tan", unlisted, "T", "T", 22, periodic},
      {"Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Round DeformConv MaxRoiPool", unlisted, "T", "T", 22},
      {"Shrink", unlisted, "T", "T", no_opset},
      {"Equal", unlisted, "T", "b", 13, plain, 11},
      {"Less Greater LessOrEqual GreaterOrEqual IsNaN", unlisted, "T", "b", 16},
      {"IsInf", unlisted, "T", "b", 20, plain, 20},
      {"Scatter ScatterElements ScatterND", unlisted, "T.T", "T", 13, carries},
      {"TopK", unlisted, "TS", "Ti", 24, carries},
      {"GridSample", unlisted, "T.", "T", 22},
      {"RoiAlign", unlisted, "TT.", "T", 22},
      {"MaxUnpool", unlisted, "T.S", "T", 22},
      {"AffineGrid Col2Im DFT", unlisted, "TS", "T", 17},
      {"STFT", unlisted, "TSTS", "T", 17},
      {"LinearAttention", unlisted, "TTTtT", "Tt", 27},
      {"Range", unlisted, "S", "0", no_opset},
      {"OneHot", unlisted, ".S.", "2", no_opset},
      {"EyeLike BitShift BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", unlisted, ".", "0", no_opset},
      {"And Or Xor Not RegexFullMatch", unlisted, ".", "b", no_opset},
      {"BlackmanWindow HammingWindow HannWindow", unlisted, "S", "f", no_opset},
      {"MelWeightMatrix", unlisted, "SS.", "f", no_opset},
      {"TfIdfVectorizer", unlisted, ".", "f", no_opset},
      {"BitCast DequantizePacked", unlisted, ".", "?", no_opset},
      {"DequantizeLinear", unlisted, ".", "1", no_opset},
      {"DynamicQuantizeLinear", unlisted, ".", "ofo", no_opset},
      {"QuantizeLinear QLinearConv QLinearMatMul StringConcat Pack", unlisted, ".", "o", no_opset},
      {"Unpack", unlisted, ".S", "o", no_opset},
      {"ConvInteger MatMulInteger", unlisted, ".", "j", no_opset},

      {"RandomNormal RandomUniform", unlisted, ".", "f", no_opset, random},
      {"RandomNormalLike RandomUniformLike Bernoulli", unlisted, ".", "0", no_opset, random},
      {"Multinomial", unlisted, ".", "j", no_opset, random},

      {"NonZero NonMaxSuppression SequenceLength", unlisted, ".", "i", no_opset, dynamic},
      {"Unique Compress", unlisted, ".", "0i", no_opset, dynamic},
      {"StringNormalizer StringSplit ImageDecoder", unlisted, ".", "oi", no_opset, dynamic},
      {"SequenceConstruct SequenceEmpty SequenceErase SequenceInsert", unlisted, ".", "o", no_opset, dynamic},
      {"SequenceMap SplitToSequence Optional", unlisted, ".", "o", no_opset, dynamic},
      {"OptionalHasElement", unlisted, ".", "b", no_opset, dynamic},
      {"If Loop Scan SequenceAt ConcatFromSequence OptionalGetElement", unlisted, ".", "?", no_opset, dynamic},
  };
  for (const op_spec& spec : table) {
    for (std::string_view rest = spec.names; opset >= spec.since && !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find(' '));
      if (word == name) return spec;
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    }
  }
  return foreign_op;
}

/// Whether a value of this type, at this port, is lowered when its node is.
constexpr bool changes_with_node(char role, value_type type) {
  return role == port::own || role == port::follows ||
         (type == value_type::float32 && (role == port::if_float || role == port::mask));
}

}  // namespace halfamp::detail
