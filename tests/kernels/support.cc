#include "kernels/support.h"

#include "kernels/cpu/targets.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cstdlib>

#include "atoll/error.h"

namespace libatoll::kernels {

std::vector<Backend> backends() {
  std::vector<Backend> all;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    all.push_back({hwy::TargetName(target), target});
  }
  all.push_back({.name = "ThreeThreads", .threads = 3});
  all.push_back({.name = "Gpu", .gpu = 0, .residence = Residence::automatic});
  all.push_back({.name = "GpuWithStateOnHost", .gpu = 0, .residence = Residence::host});
  return all;
}

void BackendTest::SetUp() {
  hwy::SetSupportedTargetsForTest(GetParam().target);
  if (place.on_host()) return;
  try {
    count_gpus();
  } catch (const Error& error) {
    ASSERT_EQ(std::getenv("ATOLL_TEST_GPU"), nullptr) << error.what();
    GTEST_SKIP() << error.what();
  }
}

void BackendTest::TearDown() { hwy::SetSupportedTargetsForTest(0); }

Bytes to_bytes(DType dtype, const std::vector<float>& values) {
  Bytes bytes(values.size() * size_of(dtype));
  with_float_type(dtype, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) write(narrow<T>(values[i]), bytes.data(), i);
  });
  return bytes;
}

std::vector<float> to_floats(DType dtype, const Bytes& bytes) {
  std::vector<float> values(bytes.size() / size_of(dtype));
  with_float_type(dtype, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = widen(read<T>(bytes.data(), i));
  });
  return values;
}

Bytes random_bytes(std::size_t count, std::mt19937& random) {
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

std::vector<float> random_floats(std::size_t count, float scale, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& x : values) x = static_cast<float>(static_cast<int>(random())) * 0x1p-31F * scale;
  return values;
}

testing::AssertionResult same_bytes(const Bytes& actual, const Bytes& expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  const auto [a, b] = std::ranges::mismatch(actual, expected);
  if (a == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "byte " << a - actual.begin() << " of " << actual.size()
                                     << " is " << int(*a) << ", not " << int(*b);
}

Tensor::Tensor(const Place& place, const Bytes& contents, std::size_t skew)
    : place_(place),
      start_(kGuard + skew),
      bytes_(contents.size()),
      buffer_(allocate_scratch(place, start_ + bytes_ + kGuard)) {
  Bytes all(start_ + bytes_ + kGuard, std::byte{0xff});
  std::ranges::copy(contents, all.data() + start_);
  copy(place_, buffer_.get(), all.data(), all.size());
}

Bytes Tensor::get() const {
  Bytes all(start_ + bytes_ + kGuard);
  copy(place_, all.data(), buffer_.get(), all.size());
  const auto intact = [](std::byte byte) { return byte == std::byte{0xff}; };
  std::byte* const first = all.data() + start_;
  EXPECT_TRUE(std::all_of(all.data(), first, intact)) << "a write before the array";
  EXPECT_TRUE(std::all_of(first + bytes_, first + bytes_ + kGuard, intact)) << "a write after it";
  return {first, first + bytes_};
}

void Tensor::set(const Bytes& contents) {
  ASSERT_EQ(contents.size(), bytes_);
  copy(place_, data(), contents.data(), bytes_);
}

Peer::Peer(std::vector<Parameter> parameters, Compression codec, const Backend& backend,
           ThreadPool& pool, const Division& division)
    : place_{backend.gpu}, parameters_(std::move(parameters)) {
  for (const Parameter& p : parameters_) {
    tensors_.emplace_back(place_, to_bytes(p.dtype, p.values), p.skew);
  }
  replica_ = make_replica(views(), codec, pool, backend.residence, division);
  captured = replica_->capture();
}

std::vector<TensorView> Peer::views() const {
  std::vector<TensorView> views;
  views.reserve(tensors_.size());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const Parameter& p = parameters_[i];
    views.emplace_back(tensors_[i].data(), p.dtype, Shape{std::ssize(p.values)}, place_);
  }
  return views;
}

std::vector<float> Peer::get(std::size_t parameter) const {
  return to_floats(parameters_[parameter].dtype, bytes(parameter));
}

void Peer::set(const std::vector<float>& values, std::size_t parameter) {
  tensors_[parameter].set(to_bytes(parameters_[parameter].dtype, values));
}

void Peer::relocate() {
  for (Tensor& tensor : tensors_) tensor = Tensor(place_, tensor.get(), 8);
  replica_->bind(views());
}

void Peer::move_to_stream(void* stream) {
  place_.stream = stream;
  for (Tensor& tensor : tensors_) tensor.move_to_stream(stream);
  replica_->bind(views());
}

Bytes Peer::state() const {
  Bytes state(replica_->state_bytes());
  replica_->read_state(0, state);
  return state;
}

Peer::Update Peer::encode(const OuterStep& step) {
  replica_->begin(step, true);
  Update update;
  for (std::size_t chunk = 0; chunk < replica_->chunks(); ++chunk) {
    const std::size_t skew = chunk % 4;
    Tensor wire({}, Bytes(replica_->chunk_bytes(chunk), std::byte{0xff}), skew);
    const Verdict verdict = replica_->encode(chunk, wire.data());
    if (update.verdict == Verdict::ok) update.verdict = verdict;
    update.chunks.push_back(wire.get());
  }
  return update;
}

void Peer::combine(std::size_t chunk, const std::vector<Update>& updates,
                   const std::vector<float>& weights) {
  std::vector<Tensor> copies;
  std::vector<const std::byte*> wires;
  wires.reserve(updates.size());
  for (const Update& update : updates) {
    wires.push_back(copies.emplace_back(Place{}, update.chunks[chunk], wires.size() % 4).data());
  }
  replica_->combine(chunk, wires, weights);
}

Bytes Peer::result(std::size_t chunk) const {
  const std::byte* const first = replica_->result(chunk);
  return {first, first + replica_->chunk_bytes(chunk)};
}

void Peer::round_alone(const OuterStep& step) {
  const std::vector<Update> updates{encode(step)};
  ASSERT_EQ(updates[0].verdict, Verdict::ok);
  for (std::size_t chunk = 0; chunk < replica_->chunks(); ++chunk) combine(chunk, updates, {1});
  ASSERT_TRUE(replica_->result_is_safe());
  replica_->apply();
}

}  // namespace libatoll::kernels
