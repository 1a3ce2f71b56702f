// Plain and transposed copies of matrices, on any executor.
#pragma once

#include "fp8/block_cases.hpp"

namespace test {

/// The rows of a matrix without their gaps, or its columns.
template <class T>
std::vector<T> lines_of(const std::vector<T>& values, const halfamp::matrix_shape& shape, bool turned) {
  std::vector<T> lines(shape.rows * shape.columns);
  for (std::size_t i = 0; i < shape.rows; ++i)
    for (std::size_t j = 0; j < shape.columns; ++j)
      lines[turned ? j * shape.rows + i : i * shape.columns + j] =
          values[i * std::max(shape.stride, shape.columns) + j];
  return lines;
}

/// Values of many magnitudes up to 4, with NaNs between the rows.
template <class T>
std::vector<T> random_matrix(const halfamp::matrix_shape& shape) {
  const std::size_t stride = std::max(shape.stride, shape.columns);
  std::vector<T> values(shape.rows * shape.columns == 0 ? 0 : (shape.rows - 1) * stride + shape.columns);
  std::mt19937 random{3};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t bits = random(), lower = (i / stride % 7 + i % stride % 5) << 23;
    const float value = from_bits<float>((0x40800000 - lower - bits % 0x6000000) | (bits << 31));
    values[i] = i % stride < shape.columns ? convert<T>(value) : convert<T>(nan);
  }
  if (!values.empty()) values.back() = convert<T>(-4.0);
  return values;
}

/// Memory that holds none of the bytes that a test expects.
template <class T>
buffer<T> stale(std::size_t count, std::size_t offset) {
  return buffer<T>{std::vector<T>(count, std::bit_cast<T>(std::uint8_t{0xff})), offset};
}

template <class Fp8, class From>
void check_matrix(const halfamp::matrix_shape& shape, std::size_t offset) {
  INFO(shape.rows, " by ", shape.columns, ", stride ", shape.stride, ", offset ", offset);
  const auto exec = make_executor();
  const auto values = random_matrix<From>(shape);
  const buffer<From> source{values, offset};
  const std::size_t count = shape.rows * shape.columns;
  const float scale = count == 0 ? 1 : std::is_same_v<Fp8, e4m3> ? 112 : 14336;
  const auto rows = scaled<Fp8>(lines_of(values, shape, false), scale);
  const auto columns = lines_of(rows, {shape.rows, shape.columns}, true);
  auto scaler = halfamp::make_delayed_scaler<Fp8>(exec);
  scaler.load({halfamp::dtype_of<Fp8>, scale});

  // Both copies, and then each alone.
  for (const int call : {0, 1, 2}) {
    const auto target = stale<Fp8>(count, offset), transposed = stale<Fp8>(count, offset);
    const auto result = call == 0   ? scaler.quantize(source.data(), target.data(), transposed.data(), shape)
                        : call == 1 ? halfamp::quantize(exec, source, target, nullptr, shape)
                                    : halfamp::quantize(exec, source, nullptr, transposed, shape);
    CHECK_EQ(result.get().amax, count == 0 ? 0 : 4);
    CHECK_EQ(result.get().scale, scale);
    if (call != 2) CHECK_EQ(first_difference(target.read(), rows), -1);
    if (call != 1) CHECK_EQ(first_difference(transposed.read(), columns), -1);
  }
  CHECK_EQ(scaler.state().amax, count == 0 ? 0 : 4);
}

/// What a matrix of dense lines becomes, with the place of each scale as cuBLASLt's documentation gives it.
template <class Fp8, class From>
struct mx_reference {
  std::vector<Fp8> values;
  std::vector<std::uint8_t> scales;
  std::vector<From> back;

  mx_reference(const std::vector<From>& source, std::size_t lines, std::size_t length) {
    const std::size_t across = ((length + 31) / 32 + 3) / 4;
    scales.resize((lines + 127) / 128 * across * 512);
    for (std::size_t i = 0; i < lines; ++i)
      for (std::size_t j = 0; 32 * j < length; ++j) {
        const From* line = source.data() + i * length;
        const std::vector<From> block(line + 32 * j, line + std::min(32 * j + 32, length));
        const int byte = block_exponent<Fp8>(block);
        scales[(i / 128 * across + j / 4) * 512 + i % 32 * 16 + i % 128 / 32 * 4 + j % 4] =
            static_cast<std::uint8_t>(byte);
        const auto stored = scaled<Fp8>(block, std::ldexp(1.0, 127 - byte));
        std::ranges::copy(stored, std::back_inserter(values));
        std::ranges::copy(scaled<From>(stored, std::ldexp(1.0, byte - 127)), std::back_inserter(back));
      }
  }
};

template <class Fp8, class From>
void check_mx_matrix(const halfamp::matrix_shape& shape, std::size_t offset) {
  INFO(shape.rows, " by ", shape.columns, ", stride ", shape.stride, ", offset ", offset);
  const auto exec = make_executor();
  auto values = random_matrix<From>(shape);
  if (shape.rows > 100 && shape.columns > 1) values[1] = convert<From>(infinity);
  const buffer<From> source{values, offset};
  const mx_reference<Fp8, From> rows{lines_of(values, shape, false), shape.rows, shape.columns};
  const mx_reference<Fp8, From> columns{lines_of(values, shape, true), shape.columns, shape.rows};
  const std::size_t count = shape.rows * shape.columns, bytes = halfamp::mx_tiled_bytes(shape.rows, shape.columns);

  for (const bool together : {false, true}) {
    const auto target = stale<Fp8>(count, offset), transposed = stale<Fp8>(count, offset);
    const auto scales = stale<std::uint8_t>(bytes, offset), transposed_scales = stale<std::uint8_t>(bytes, offset);
    const halfamp::mx_matrix<Fp8> plain{target, scales}, turned{transposed.data(), transposed_scales.data()};
    if (!together) halfamp::quantize_blocks(exec, source, shape, plain);
    const auto result = together ? halfamp::quantize_blocks(exec, source, shape, plain, turned)
                                 : halfamp::quantize_blocks(exec, source, shape, {}, turned);
    CHECK_EQ(result.get().finite, std::ranges::all_of(lines_of(values, shape, false), is_finite<From>));
    CHECK_EQ(first_difference(target.read(), rows.values), -1);
    CHECK_EQ(first_difference(transposed.read(), columns.values), -1);
    CHECK(scales.read() == rows.scales);
    CHECK(transposed_scales.read() == columns.scales);
    if (!together) continue;

    halfamp::dequantize_blocks(exec, halfamp::mx_matrix<const Fp8>{target, scales}, shape, source);
    const auto back = source.read();
    CHECK_EQ(first_difference(lines_of(back, shape, false), rows.back), -1);
    CHECK_EQ(std::ranges::count_if(back, is_nan<From>), values.size() - count);
  }
}

inline const halfamp::matrix_shape ragged_shapes[] = {
    {0, 5}, {5, 0}, {1, 1}, {1, 300}, {70, 1}, {192, 96}, {33, 47, 50}, {144, 160, 176}, {129, 259}, {3, 8300, 8301}};

}  // namespace test

TEST_CASE("plain and transposed copies have the reference's bits, for any shape, stride and alignment") {
  for (const auto& shape : test::ragged_shapes) {
    if (test::simulated && shape.columns > 1000) continue;
    test::check_matrix<test::e4m3, halfamp::bfloat16>(shape, 0);
    test::check_matrix<test::e4m3, float>(shape, shape.rows % 2 * 3);
  }
  test::check_matrix<test::e4m3, halfamp::bfloat16>({192, 96}, 1);
}

TEST_CASE("each MXFP8 copy is quantized from the source, has tiled scales with zeros for padding, and comes back") {
  for (const auto& shape : test::ragged_shapes) {
    if (test::simulated && shape.columns > 1000) continue;
    test::check_mx_matrix<test::e4m3, halfamp::bfloat16>(shape, shape.rows % 2 * 3);
    test::check_mx_matrix<test::e4m3, float>(shape, 0);
  }
}

TEST_CASE("among 200 by 8 scales, (33, 2) lies at 22 and (199, 7) at 1659") {
  std::vector<float> values(std::size_t{200} * 256);
  values[33 * 256 + 2 * 32] = 448;
  values.back() = 1;
  std::vector<std::uint8_t> expected(2048);
  expected[22] = 127;
  expected[1659] = 119;
  const auto target = test::zeros<test::e4m3>(values.size());
  const auto scales = test::stale<std::uint8_t>(halfamp::mx_tiled_bytes(200, 256), 0);
  halfamp::quantize_blocks(test::make_executor(), test::buffer<float>{values}, halfamp::matrix_shape{200, 256},
                           halfamp::mx_matrix<test::e4m3>{target, scales});
  CHECK(scales.read() == expected);
}

TEST_CASE("the flat calls take ranges") {
  const auto exec = test::make_executor();
  const test::buffer<float> source{3.5, -7}, back{0, 0}, longer{0, 0, 0};
  const test::buffer<test::e4m3> target{0, 0};
  const test::buffer<std::uint8_t> exponents{0};
  halfamp::dequantize(exec, target, back, halfamp::quantize(exec, source, target));
  CHECK_EQ(back.values(), source.values());
  back.write({0, 0});
  halfamp::quantize_blocks(exec, source, target, exponents);
  halfamp::dequantize_blocks(exec, target, back, exponents);
  CHECK_EQ(back.values(), source.values());
  CHECK_REFUSED("ranges of one size", halfamp::quantize(exec, longer, target));
  CHECK_REFUSED("exponents has 0 bytes", halfamp::quantize_blocks(exec, source, target, std::span<std::uint8_t>{}));
}

TEST_CASE("a bad shape, short memory or an overlap is refused, and changes nothing") {
  using shape = halfamp::matrix_shape;
  using matrix = halfamp::mx_matrix<test::e4m3>;
  const auto exec = test::make_executor();
  auto scaler = halfamp::make_delayed_scaler<test::e4m3>(exec);
  const test::buffer<float> source{1, 2, 3, 4, 5, 6};
  const auto target = test::zeros<test::e4m3>(6), other = test::zeros<test::e4m3>(12);
  const auto scales = test::zeros<std::uint8_t>(1023);
  const halfamp::delayed_call_options inside{.set_if_nonfinite = reinterpret_cast<int*>(target.data())};
  CHECK_REFUSED("stride is 2, less than its 3 columns", scaler.quantize(source, target, other, shape{2, 3, 2}));
  CHECK_REFUSED("look for a negative size", scaler.quantize(source, target, other, shape{SIZE_MAX, 3}));
  CHECK_REFUSED("look for a negative size", scaler.quantize(source, target, other, shape{1UL << 32, 1UL << 32}));
  CHECK_REFUSED("source has 6 elements and a matrix of 2 by 3 needs 7",
                scaler.quantize(source, target, other, shape{2, 3, 4}));
  CHECK_REFUSED("transposed has 0 elements", scaler.quantize(source, target, std::span<test::e4m3>{}, shape{2, 3}));
  CHECK_REFUSED("source is a null pointer", scaler.quantize(static_cast<float*>(nullptr), target, other, shape{2, 3}));
  CHECK_REFUSED("both targets are null", scaler.quantize(source, nullptr, nullptr, shape{2, 3}));
  CHECK_REFUSED("overlaps target", scaler.quantize(source, other.data(), other.data() + 5, shape{2, 3}));
  CHECK_REFUSED("overlaps source",
                halfamp::quantize(exec, source, target, reinterpret_cast<test::e4m3*>(source.data()), shape{2, 3}));
  CHECK_REFUSED("set_if_nonfinite (4 bytes", scaler.quantize(source, target, other, shape{2, 3}, inside));
  CHECK_REFUSED("set_if_nonfinite overlaps 'target'", scaler.quantize(source, target, inside));

  const matrix plain{target, scales};
  CHECK_REFUSED("overlaps plain.scales",
                halfamp::quantize_blocks(exec, source, shape{2, 3}, plain, matrix{other, scales.data() + 511}));
  CHECK_REFUSED("turned.scales has 6 elements and a matrix of 2 by 3 needs 512",
                halfamp::quantize_blocks(exec, source, shape{2, 3}, plain, matrix{other, std::span{scales.data(), 6}}));
  CHECK_REFUSED("plain.scales is a null pointer",
                halfamp::quantize_blocks(exec, source, shape{2, 3}, matrix{target, nullptr}));
  CHECK_REFUSED("both targets are null", halfamp::quantize_blocks(exec, source, shape{2, 3}, matrix{}));
  CHECK_REFUSED("target has 6 elements", halfamp::dequantize_blocks(exec, plain, shape{2, 3, 4}, source));
  CHECK_EQ(target.values(), std::vector<double>(6));
  CHECK_EQ(other.values(), std::vector<double>(12));
  CHECK_EQ(scales.values(), std::vector<double>(1023));
  CHECK(scaler.state() == halfamp::delayed_state{});
}
