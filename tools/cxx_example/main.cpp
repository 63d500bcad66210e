// A training step of causal attention with RoPE, on a batch and on packed sequences.
//
//   attention_example [HEAD_SIZE]
//
// It prints each input and result as a line: its name, its shape, and its bytes in hex.
#include <cmath>

#include "memory.h"

namespace {

using fused::Tensor;
using jitops::cxx::bfloat16, jitops::cxx::float32, jitops::cxx::int32;
using Shape = std::vector<int64_t>;
using Offsets = std::optional<fused::View>;

constexpr int64_t kHeads = 4, kKeyHeads = 2, kBatch = 2, kLength = 40;

size_t bytes_of(const Tensor& tensor) {
  size_t bytes = tensor.dtype.bits / 8;
  for (int64_t size : tensor.shape) bytes *= size;
  return bytes;
}

class Trainer {
 public:
  explicit Trainer(int64_t head_size) : head_size_(head_size) {}

  // `tokens` is [batch, length], or [total] for the packed sequences that `offsets` delimits.
  void step(const std::string& name, const Shape& tokens, const Offsets& offsets) {
    const Tensor q = random(heads(tokens, kHeads)), k = random(heads(tokens, kKeyHeads));
    const Tensor v = random(k.shape), dout = random(q.shape), freqs = angles();

    const Tensor q_rotated = rotate(q, freqs, offsets, false), k_rotated = rotate(k, freqs, offsets, false);
    const Tensor out = empty(q.shape);
    const Tensor lse =
        empty(offsets ? Shape{kHeads, tokens[0]} : Shape{tokens[0], kHeads, tokens[1]}, float32);
    const double scale = 1 / std::sqrt(double(head_size_));
    const int64_t window_left = -1, window_right = 0;  // causal
    fused::attention_into(memory_.context(), out, lse, q_rotated, k_rotated, v, offsets, offsets, {}, {}, {},
                          /*bias=*/{}, /*alibi_slopes=*/{}, /*dropout_seed=*/{}, /*sink_ptr=*/{}, scale,
                          window_left, window_right, /*top_left=*/false, /*logits_soft_cap=*/0,
                          /*dropout_p=*/0, /*deterministic=*/true, /*num_splits=*/0);

    const Tensor dq_rotated = empty(q.shape), dk_rotated = empty(k.shape), dv = empty(v.shape);
    fused::attention_backward_into(memory_.context(), dq_rotated, dk_rotated, dv, /*dbias=*/{}, /*dsink=*/{},
                                   dout, /*dlse=*/{}, out, lse, q_rotated, k_rotated, v, offsets, offsets, {},
                                   {}, {}, {}, {}, {}, {}, scale, window_left, window_right, false, 0, 0,
                                   /*deterministic=*/true, 0);
    const Tensor dq = rotate(dq_rotated, freqs, offsets, true), dk = rotate(dk_rotated, freqs, offsets, true);

    const std::pair<const char*, const Tensor&> all[] = {
        {"q", q},     {"k", k},     {"v", v},   {"dout", dout}, {"freqs", freqs},
        {"out", out}, {"lse", lse}, {"dq", dq}, {"dk", dk},     {"dv", dv}};
    for (const auto& [part, tensor] : all) print(name + "." + part, tensor);
  }

  template <class Element>
  Tensor upload(const std::vector<Element>& values, const Shape& shape, fused::DType dtype) {
    const Tensor tensor = empty(shape, dtype);
    memory_.copy(tensor.data, values.data(), bytes_of(tensor));
    return tensor;
  }

  void print(const std::string& name, const Tensor& tensor) {
    std::vector<uint8_t> bytes(bytes_of(tensor));
    memory_.copy(bytes.data(), tensor.data, bytes.size());
    std::printf("%s", name.c_str());
    for (int64_t size : tensor.shape) std::printf(" %lld", static_cast<long long>(size));
    std::printf(" ");
    for (uint8_t byte : bytes) std::printf("%02x", byte);
    std::printf("\n");
  }

 private:
  // As TransformerEngine's apply_rotary_pos_emb. The backward is the rotation's transpose.
  Tensor rotate(const Tensor& input, const Tensor& freqs, const Offsets& offsets, bool backward) {
    constexpr int64_t kBshd = 1, kThd = 2, kInFp32 = 0;
    const Tensor out = empty(input.shape);
    fused::rope_1c(memory_.context(), out, input, freqs, /*sin=*/{}, /*positions=*/{}, /*offsets=*/{},
                   offsets,
                   /*start_positions=*/{}, offsets ? kThd : kBshd, /*cp_size=*/1, /*cp_rank=*/0,
                   /*rotate_style=*/0, /*reuse_freqs_front_part=*/false, /*nope_first=*/false, backward,
                   /*transpose_output=*/false, kInFp32);
    return out;
  }

  Shape heads(Shape tokens, int64_t count) const {
    tokens.insert(tokens.end(), {count, head_size_});
    return tokens;
  }

  Tensor empty(const Shape& shape, fused::DType dtype = bfloat16) {
    Tensor tensor{nullptr, dtype, Memory::device, shape};
    tensor.data = memory_.allocate(bytes_of(tensor));
    return tensor;
  }

  // Of either sign, with magnitudes from 1/8 to 2.
  Tensor random(const Shape& shape) {
    std::vector<uint16_t> values(bytes_of({nullptr, bfloat16, Memory::device, shape}) / 2);
    for (uint16_t& bits : values) {
      seed_ = seed_ * 1664525 + 1013904223;
      bits = 0x3e00 | (seed_ >> 16 & 0x81ff);
    }
    return upload(values, shape, bfloat16);
  }

  Tensor angles() {
    const int64_t positions = kBatch * kLength, pairs = head_size_ / 2;
    std::vector<float> values;
    for (int64_t position = 0; position < positions; ++position)
      for (int64_t i = 0; i < head_size_; ++i)
        values.push_back(float(position * std::pow(1e4, -double(i % pairs) / pairs)));
    return upload(values, {positions, 1, 1, head_size_}, float32);
  }

  Memory memory_;
  int64_t head_size_;
  uint32_t seed_ = 1;
};

}  // namespace

int main(int count, char** arguments) try {
  const int64_t head_size = count > 1 ? std::atoi(arguments[1]) : 128;
  if (head_size < 2 || count > 2) throw std::runtime_error("its one argument is the size of a head");
  Trainer trainer(head_size);
  trainer.step("batch", {kBatch, kLength}, {});
  const Tensor offsets = trainer.upload<int32_t>({0, 7, 7, 45, kBatch * kLength}, {5}, int32);
  trainer.print("varlen.offsets", offsets);
  trainer.step("varlen", {kBatch * kLength}, offsets);
} catch (const std::exception& error) {  // such as a fused::Error
  std::fprintf(stderr, "attention_example: %s\n", error.what());
  return 1;
}
