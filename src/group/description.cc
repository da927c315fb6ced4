#include "group/description.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace libatoll::description {
namespace {

using Kind = Call::Kind;

constexpr auto kNames = std::to_array<std::string_view>(
    {"barrier", "allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "alltoall",
     "send", "recv", "neighbor_allreduce", "neighbor_allgather"});
constexpr std::size_t kLongestQuote = 80;

std::string_view name_of(Kind kind) { return kNames.at(static_cast<std::size_t>(kind)); }
bool reduces(Kind kind) { return kind >= Kind::allreduce && kind <= Kind::reduce_scatter; }
bool has_root(Kind kind) { return kind == Kind::reduce || kind == Kind::broadcast; }

// Numbers take seven bits a byte, lowest first.
template <class T>
void put(Bytes& bytes, T value) {
  auto rest = static_cast<std::uint64_t>(value);
  for (; rest >= 0x80; rest >>= 7) bytes.push_back(static_cast<std::byte>(rest | 0x80));
  bytes.push_back(static_cast<std::byte>(rest));
}

class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  /// Gives zero for one that is missing or above `most`, and is then no longer ok().
  template <class T>
  T get(T most) {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<std::uint64_t>(rest_.front());
      rest_ = rest_.subspan(1);
      value |= (byte & 0x7f) << shift;
      if (byte >= 0x80) continue;
      if (value > static_cast<std::uint64_t>(most)) break;
      return static_cast<T>(value);
    }
    ok_ = false;
    return {};
  }
  std::int64_t any() { return get<std::int64_t>(-1); }
  std::size_t count() { return get(rest_.size()); }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(rest_.data()), rest_.size()};
  }
  bool ok() const { return ok_; }

 private:
  std::span<const std::byte> rest_;
  bool ok_ = true;
};

std::string describe(const Call& call, std::size_t index, std::size_t form_from) {
  std::vector<std::string> parts;
  if (call.in.size() == 1) {
    parts.push_back(description::describe(call.in[0]));
  } else if (index < call.in.size()) {
    parts.push_back(fmt::format("{} arrays, of which number {} is {}", call.in.size(), index,
                                description::describe(call.in[index])));
  } else if (call.kind != Kind::barrier) {
    parts.push_back(fmt::format("{} arrays", call.in.size()));
  }
  if (form_from < call.form.size()) {
    parts.push_back(fmt::format("laid out as {}{}{}", form_from > 0 ? "..." : "",
                                call.form.substr(form_from, kLongestQuote),
                                call.form.size() - form_from > kLongestQuote ? "..." : ""));
  }
  if (has_root(call.kind)) parts.push_back(fmt::format("root={}", call.peer));
  if (reduces(call.kind)) parts.push_back(fmt::format("op={}", to_string(call.op)));
  if (call.options.compression != Compression::none) {
    parts.push_back(fmt::format("compression={}", to_string(call.options.compression)));
  }
  if (call.options.algorithm != Algorithm::automatic) {
    parts.push_back(fmt::format("algorithm={}", to_string(call.options.algorithm)));
  }
  return fmt::format("{}({})", name_of(call.kind), fmt::join(parts, ", "));
}

std::vector<Algorithm> algorithms_of(Kind kind) {
  using enum Algorithm;
  switch (kind) {
    case Kind::allreduce:
      return {one_hop, direct, ring, halving, two_level, native};
    case Kind::broadcast:
      return {one_hop, direct, ring, tree, two_level, native};
    case Kind::reduce:
      return {one_hop, direct, native};
    case Kind::reduce_scatter:
    case Kind::allgather:
    case Kind::alltoall:
      return {direct, native};
    default:
      return {};
  }
}

std::string fault_in_options(const Call& call) {
  if (const Algorithm chosen = call.options.algorithm; chosen != Algorithm::automatic) {
    const std::vector<Algorithm> known = algorithms_of(call.kind);
    if (std::ranges::count(known, chosen) == 0) {
      std::vector<std::string_view> names{to_string(Algorithm::automatic)};
      for (const Algorithm one : known) names.push_back(to_string(one));
      return fmt::format("{} has no algorithm {}; choose from {}", name_of(call.kind),
                         to_string(chosen), fmt::join(names, ", "));
    }
  }
  if (call.options.compression == Compression::none) return {};
  if (!call.in.empty() && std::ranges::none_of(call.in, is_floating, &TensorView::dtype)) {
    return fmt::format("compression is for floating values, and these are {}",
                       to_string(call.in[0].dtype));
  }
  if (reduces(call.kind) && call.op != Op::sum && call.op != Op::mean) {
    return fmt::format("compression is for sum and mean, and op is {}", to_string(call.op));
  }
  return {};
}

std::string fault_in_array(const Call& call, const TensorView& array) {
  const bool averages =
      call.kind == Kind::neighbor_allreduce || (reduces(call.kind) && call.op == Op::mean);
  if (averages && !is_floating(array.dtype)) {
    return fmt::format("the mean of {} values may not be whole; cast them to a floating type",
                       to_string(array.dtype));
  }
  if (call.kind != Kind::reduce_scatter && call.kind != Kind::alltoall) return {};
  if (array.shape.empty()) {
    return fmt::format("{} divides axis 0 among the peers, and this array has no axes",
                       name_of(call.kind));
  }
  const std::int64_t rows = array.shape[0];
  const auto fits = [rows](std::int64_t split) { return split >= 0 && split <= rows; };
  if (!call.splits.empty() && (!std::ranges::all_of(call.splits, fits) ||
                               std::reduce(call.splits.begin(), call.splits.end()) != rows)) {
    return fmt::format("splits must be at least 0 and add up to the {} rows, and they are {}", rows,
                       to_string(call.splits));
  }
  return {};
}

}  // namespace

Bytes encode(const Call& call, bool shared_only) {
  Bytes bytes;
  bytes.reserve(32 + 8 * call.in.size() + call.form.size());
  put(bytes, call.kind);
  put(bytes, call.op);
  put(bytes, call.options.compression);
  put(bytes, call.options.algorithm);
  put(bytes, call.peer);
  put(bytes, call.tag);
  put(bytes, call.in.size());
  for (const TensorView& array : call.in) {
    put(bytes, array.dtype);
    put(bytes, array.shape.size());
    for (std::size_t axis = shared_only ? 1 : 0; axis < array.shape.size(); ++axis) {
      put(bytes, array.shape[axis]);
    }
  }
  if (!shared_only) {
    put(bytes, call.splits.size());
    for (const std::int64_t split : call.splits) put(bytes, split);
  }
  const auto form = std::as_bytes(std::span{call.form});
  bytes.insert(bytes.end(), form.begin(), form.end());
  return bytes;
}

std::optional<Call> decode(std::span<const std::byte> bytes) {
  Reader reader(bytes);
  Call call;
  call.kind = reader.get(Kind::neighbor_allgather);
  call.op = reader.get(Op::prod);
  call.options.compression = reader.get(Compression::int4);
  call.options.algorithm = reader.get(Algorithm::native);
  call.peer = static_cast<int>(reader.any());
  call.tag = reader.any();
  call.in.resize(reader.count());
  for (TensorView& array : call.in) {
    array.dtype = reader.get(DType::boolean);
    array.shape.resize(reader.count());
    for (std::int64_t& length : array.shape) length = reader.get(INT64_MAX);
  }
  call.splits.resize(reader.count());
  for (std::int64_t& split : call.splits) split = reader.any();
  call.form = reader.text();
  return reader.ok() ? std::optional(std::move(call)) : std::nullopt;
}

std::string describe(const TensorView& array) {
  return fmt::format("{} of shape {}", to_string(array.dtype), to_string(array.shape));
}

std::pair<std::string, std::string> contrast(const Call& one, const Call& other) {
  const auto alike = [&](const TensorView& a, const TensorView& b) {
    const int free_axes = is_ragged(one.kind) && !a.shape.empty() ? 1 : 0;
    return a.dtype == b.dtype && a.shape.size() == b.shape.size() &&
           std::equal(a.shape.begin() + free_axes, a.shape.end(), b.shape.begin() + free_axes);
  };
  const std::size_t index = std::ranges::mismatch(one.in, other.in, alike).in1 - one.in.begin();
  std::size_t form_from = std::ranges::mismatch(one.form, other.form).in1 - one.form.begin();
  form_from -= std::min(form_from, kLongestQuote / 2);
  if (one.form == other.form) form_from = std::string::npos;
  return {describe(one, index, form_from), describe(other, index, form_from)};
}

std::string fault_in(const Call& call, std::size_t peers) {
  if (call.peer < 0 || static_cast<std::size_t>(call.peer) >= peers) {
    const char* role = has_root(call.kind) ? "root" : call.kind == Kind::send ? "to" : "source";
    return fmt::format("{} is {}, and the ranks are 0 to {}", role, call.peer, peers - 1);
  }
  if (!call.splits.empty() && (call.kind != Kind::alltoall || call.splits.size() != peers)) {
    return fmt::format("splits are for alltoall, and need a number for each of the {} peers",
                       peers);
  }
  for (const TensorView& array : call.in) {
    if (std::string fault = fault_in_array(call, array); !fault.empty()) return fault;
  }
  return fault_in_options(call);
}

}  // namespace libatoll::description
