#include "islands/stand_in.h"

#include "base/bytes.h"
#include "base/log.h"
#include "kernels/sparse.h"

namespace libatoll::islands {
namespace {

using kernels::Landing;

std::size_t bytes_to(std::size_t block) { return block * kernels::kBlock * sizeof(float); }

}  // namespace

// While a fragment is frozen, the calls of its round may come from another thread. Those touch
// nothing but the intercom.
class StandIn::Replica final : public kernels::Replica {
 public:
  explicit Replica(StandIn& model) : model_(model), intercom_(model.intercom_) {}

  void bind(std::span<const TensorView> /*parameters*/) override {}

  bool capture() override { return model_.refresh(0, fragments()), all(Op::capture); }
  bool moved() override { return model_.refresh(0, fragments()), sum(Op::moved) > 0; }
  void restore() override { write_all(Op::restore); }
  void swap_in() override { model_.refresh(0, fragments()), write_all(Op::swap_in); }
  void swap_out() override { write_all(Op::swap_out); }

  void select(std::size_t fragment) override { model_.selected_ = fragment; }
  void freeze() override {
    model_.refresh(selected(), selected() + 1);
    intercom_.call_all(request(Op::freeze, selected()));
    frozen_ = true;
  }
  void land(Landing how) override {
    frozen_ = false;
    if (how == Landing::whole) return write_all(Op::land, static_cast<std::uint64_t>(how));
    if (how == Landing::blend) model_.refresh(selected(), selected() + 1);
    model_.note_writing(selected(), selected() + 1);
    intercom_.call_all(request(Op::land, selected(), static_cast<std::uint64_t>(how)));
  }

  std::size_t chunks() const override { return spread().layout.chunks(); }
  std::size_t chunk_bytes(std::size_t chunk) const override {
    return spread().layout.chunk(chunk).bytes();
  }

  void begin(const kernels::OuterStep& step, bool contribute) override {
    if (contribute && !frozen_) model_.refresh(selected(), selected() + 1);
    intercom_.call_all(
        request(Op::begin, selected(), contribute ? 1 : 0, 0, std::as_bytes(std::span{&step, 1})));
  }
  kernels::Verdict encode(std::size_t chunk, std::byte* wire) override {
    return static_cast<kernels::Verdict>(
        intercom_.call(holder(chunk), about(Op::encode, chunk), {wire, chunk_bytes(chunk)}));
  }
  void combine(std::size_t chunk, std::span<const std::byte* const> updates,
               std::span<const float> weights) override {
    std::size_t room = 0;
    for (const std::byte* one : updates) room = std::max(room, filled(chunk, one).size());
    room = (room + 15) / 16 * 16;
    packed_.resize(updates.size() * room + weights.size_bytes());
    std::byte* next = packed_.data();
    for (const std::byte* one : updates)
      copy_bytes(std::exchange(next, next + room), filled(chunk, one));
    copy_bytes(next, std::as_bytes(weights));
    intercom_.ask(holder(chunk), about(Op::combine, chunk, updates.size(), packed_));
  }
  // It lasts only until the next call, which is all that a run needs.
  const std::byte* result(std::size_t chunk) const override {
    result_.resize(chunk_bytes(chunk));
    intercom_.call(holder(chunk), about(Op::result, chunk), result_);
    return result_.data();
  }
  void receive(std::size_t chunk, const std::byte* wire) override {
    intercom_.ask(holder(chunk), about(Op::receive, chunk, 0, filled(chunk, wire)));
  }
  bool result_is_safe() override {
    return std::ranges::min(intercom_.call_all(request(Op::result_is_safe, selected()))) != 0;
  }
  void apply() override {
    if (!frozen_) model_.note_writing(selected(), selected() + 1);
    intercom_.call_all(request(Op::apply, selected()));
  }

  std::uint64_t fingerprint() override { return sum(Op::fingerprint); }
  bool verify() override { return all(Op::verify); }

  std::size_t state_bytes() const override {
    return 2 * bytes_to(model_.spreads_.back().blocks.back());
  }
  void read_state(std::size_t offset, std::span<std::byte> to) override {
    model_.read(Op::read_state, offset, to);
  }
  void write_state(std::size_t offset, Bytes from) override {
    model_.write(Op::write_state, offset, from);
  }

  void settle_feedback(bool counted) override {
    intercom_.call_all(request(Op::settle_feedback, selected(), counted ? 1 : 0));
  }
  void read_feedback(std::size_t /*offset*/, std::span<std::byte> /*to*/) override {
    throw std::logic_error("an island's feedback is read from a copy of its state");
  }
  void write_feedback(std::size_t offset, Bytes from) override {
    model_.write(Op::write_feedback, offset, from);
  }

 private:
  std::size_t fragments() const { return model_.spreads_.size(); }
  std::size_t selected() const { return model_.selected_; }
  const Spread& spread() const { return model_.spreads_[selected()]; }
  std::size_t holder(std::size_t chunk) const {
    return Spread::holder(chunk, chunks(), intercom_.size());
  }
  Bytes filled(std::size_t chunk, const std::byte* wire) const {
    return kernels::filled(spread().layout.codec(), {wire, chunk_bytes(chunk)});
  }
  Request about(Op op, std::size_t chunk, std::size_t count = 0, Bytes payload = {}) const {
    return request(op, selected(), chunk - spread().chunks[holder(chunk)], count, payload);
  }

  // Of the answers for all parts of all fragments.
  std::uint64_t sum(Op op, std::uint64_t at = 0) {
    std::uint64_t total = 0;
    for (std::size_t fragment = 0; fragment < fragments(); ++fragment) {
      for (const std::uint64_t one : intercom_.call_all(request(op, fragment, at))) total += one;
    }
    return total;
  }
  bool all(Op op) { return sum(op) == fragments() * intercom_.size(); }
  void write_all(Op op, std::uint64_t at = 0) {
    model_.note_writing(0, fragments());
    sum(op, at);
  }

  StandIn& model_;
  Intercom& intercom_;
  bool frozen_ = false;
  std::vector<std::byte> packed_;
  mutable std::vector<std::byte> result_;
};

StandIn::StandIn(const Atlas& atlas, const Depot& depot, Intercom& intercom, Orders orders)
    : atlas_(atlas),
      spreads_(depot.spreads()),
      intercom_(intercom),
      orders_(std::move(orders)),
      addresses_(atlas.bytes()) {}

Model StandIn::model() {
  const std::vector<TensorView> views = atlas_.views(addresses_.data(), {.elsewhere = this});
  Model model{.locate = [this, views] { return locate(), std::vector(views); },
              .written = [this] { written(); }};
  for (const Atlas::Entry& entry : atlas_.entries())
    model.tensors.push_back({entry.whole.name, views[model.tensors.size()], entry.whole.role});
  return model;
}

std::unique_ptr<kernels::Replica> StandIn::make_replica(Compression codec,
                                                        const kernels::Division& division) {
  intercom_.call_all(request(Op::divide, 0, static_cast<std::uint64_t>(codec), 0,
                             std::as_bytes(std::span{&division, 1})));
  mirrors_.assign(division.fragments, Mirror::stale);
  return std::make_unique<Replica>(*this);
}

StandIn::ReadCopy StandIn::copy_state(bool with_feedback) {
  intercom_.call_all(request(Op::make_copy, 0, with_feedback ? 1 : 0));
  const std::shared_ptr<StandIn> lease(this, [](StandIn* self) {
    try {
      self->intercom_.call_all(request(Op::drop_copy));
    } catch (const std::exception& error) {
      log::debug("{}", error.what());
    }
  });
  return std::bind_front(&StandIn::read, lease, Op::read_copy);
}

// Calls visit(rank, fragment, offset in that part's arrays, some of the bytes). The arrays are the
// shared model, the momentum and, in a copy, the feedback.
template <class Span, class Visit>
void StandIn::for_each_holder(std::size_t offset, Span bytes, Visit visit) const {
  for (std::size_t fragment = 0; fragment < spreads_.size(); ++fragment) {
    const std::vector<std::size_t>& blocks = spreads_[fragment].blocks;
    for (std::size_t rank = 0; rank < intercom_.size(); ++rank) {
      const std::size_t length = bytes_to(blocks[rank + 1] - blocks[rank]);
      for (const std::size_t array : {0, 1, 2}) {
        const std::size_t start = bytes_to(array * spreads_.back().blocks.back() + blocks[rank]);
        const std::size_t from = std::max(offset, start);
        const std::size_t to = std::min(offset + bytes.size(), start + length);
        if (from >= to) continue;
        for_each_piece(bytes.subspan(from - offset, to - from), [&](std::size_t at, Span piece) {
          visit(rank, fragment, array * length + from - start + at, piece);
        });
      }
    }
  }
}

void StandIn::read(Op op, std::size_t offset, std::span<std::byte> to) const {
  for_each_holder(offset, to, [&](auto rank, auto fragment, auto at, auto piece) {
    intercom_.ask(rank, request(op, fragment, at, piece.size()), piece);
  });
  intercom_.settle();
}

void StandIn::write(Op op, std::size_t offset, Bytes from) const {
  for_each_holder(offset, from, [&](auto rank, auto fragment, auto at, auto piece) {
    intercom_.ask(rank, request(op, fragment, at, piece.size(), piece));
  });
}

void StandIn::locate() {
  if (!std::exchange(located_, true)) orders_.locate();
}

void StandIn::written() {
  if (!written_) return;
  std::vector<std::size_t> ahead;
  for (std::size_t fragment = 0; fragment < mirrors_.size(); ++fragment) {
    if (mirrors_[fragment] != Mirror::ahead) continue;
    ahead.push_back(fragment);
    mirrors_[fragment] = Mirror::fresh;
  }
  locate();
  intercom_.settle();
  orders_.take_out(ahead);
  located_ = written_ = false;
}

void StandIn::lend() {
  written();
  located_ = false;
}

void StandIn::release() {
  lend();
  std::ranges::fill(mirrors_, Mirror::stale);
}

void StandIn::refresh(std::size_t first, std::size_t end) {
  std::vector<std::size_t> stale;
  for (; first < end; ++first) {
    if (mirrors_[first] != Mirror::stale) continue;
    stale.push_back(first);
    mirrors_[first] = Mirror::fresh;
  }
  if (stale.empty()) return;
  locate();
  orders_.send_in(stale);
}

void StandIn::note_writing(std::size_t first, std::size_t end) {
  std::fill_n(&mirrors_[first], end - first, Mirror::ahead);
  written_ = true;
}

void StandIn::copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes == 0) return;
  const auto address_of = [this](const std::byte* one) {
    return reinterpret_cast<std::uintptr_t>(one) -
           reinterpret_cast<std::uintptr_t>(addresses_.data());
  };
  const bool writes = address_of(to) < atlas_.bytes();
  const std::size_t address = address_of(writes ? to : from);
  const std::span host{writes ? const_cast<std::byte*>(from) : to, bytes};
  if (address >= atlas_.bytes() || address_of(host.data()) < atlas_.bytes())
    throw std::logic_error("a copy must go between an island's tensor and host memory");
  address < atlas_.trained_bytes() ? copy_trained(address, host, writes)
                                   : copy_own(address, host, writes);
}

void StandIn::copy_trained(std::size_t address, std::span<std::byte> host, bool writes) {
  for (std::size_t fragment = 0; fragment < spreads_.size(); ++fragment) {
    const std::vector<std::size_t>& bounds = spreads_[fragment].addresses;
    for (std::size_t rank = 0; rank < intercom_.size(); ++rank) {
      const std::size_t from = std::max(address, bounds[rank]);
      const std::size_t to = std::min(address + host.size(), bounds[rank + 1]);
      if (from >= to) continue;
      refresh(fragment, fragment + 1);
      if (writes) note_writing(fragment, fragment + 1);
      for_each_piece(host.subspan(from - address, to - from), [&](std::size_t at, auto piece) {
        writes ? intercom_.ask(rank, request(Op::write_mirror, 0, from + at, piece.size(), piece))
               : intercom_.ask(rank, request(Op::read_mirror, 0, from + at, piece.size()), piece);
      });
    }
  }
  if (!writes) intercom_.settle();
}

// Frozen tensors and buffers have no mirror. A write goes to all who hold the values.
void StandIn::copy_own(std::size_t address, std::span<std::byte> host, bool writes) {
  locate();
  written_ |= writes;
  std::vector<std::byte> own;
  for (std::size_t rank = 0; rank < intercom_.size(); ++rank) {
    for (const Atlas::Slice& slice : atlas_.slices(rank, address, address + host.size())) {
      const Atlas::Entry& entry = atlas_.entries()[slice.tensor];
      if (!writes && entry.source(rank, 0) != rank) continue;
      const std::size_t size = entry.value_bytes();
      const auto shuffle = [&](std::size_t at, std::size_t index, std::size_t count) {
        std::byte* const whole = &host[entry.address + index * size - address];
        writes ? std::copy_n(whole, count * size, &own[at * size])
               : std::copy_n(&own[at * size], count * size, whole);
      };
      own.resize(slice.count * size);
      if (writes) entry.boxes[rank].for_each_stretch(slice.first, slice.count, shuffle);
      for_each_piece(std::span{own}, [&](std::size_t offset, std::span<std::byte> piece) {
        Request asked = request(writes ? Op::write_own : Op::read_own, slice.tensor,
                                slice.first + offset / size, piece.size());
        if (writes) asked.payload = std::exchange(piece, {});
        intercom_.ask(rank, asked, piece);
      });
      if (writes) continue;
      intercom_.settle();
      entry.boxes[rank].for_each_stretch(slice.first, slice.count, shuffle);
    }
  }
}

}  // namespace libatoll::islands
