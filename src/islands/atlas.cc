#include "islands/atlas.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "kernels/codec.h"
#include "training/tensors.h"

namespace libatoll::islands {
namespace {

constexpr std::size_t kAlignment = 64;

std::size_t round_up(std::size_t number, std::size_t unit) {
  return (number + unit - 1) / unit * unit;
}

void check_cover(const Atlas::Entry& entry) {
  const std::vector<Box>& boxes = entry.boxes;
  std::size_t count = 0;
  bool apart = true;
  for (auto box = boxes.begin(); box != boxes.end(); ++box) {
    if (std::find(boxes.begin(), box, *box) != box) continue;
    count += box->count();
    apart &= std::none_of(boxes.begin(), box, [&](const Box& one) { return one.overlaps(*box); });
  }
  if (!apart || count != entry.whole.view.count()) {
    throw Mismatch(log::printable(
        fmt::format("the island's shards of {} do not make up the whole. An island must have all "
                    "the ranks that the model is sharded over",
                    entry.whole.name)));
  }
}

}  // namespace

std::size_t Atlas::Entry::source(std::size_t rank, std::size_t reader) const {
  for (std::size_t next = reader;; next = (next + 1) % boxes.size()) {
    if (boxes[next] == boxes[rank]) return next;
  }
}

Atlas::Atlas(Intercom& intercom, const std::vector<Tensor>& own,
             const std::map<std::string, Shard>& shards) {
  Model model;
  Note places = Note::array();
  std::size_t sharded = 0;
  for (const auto& [name, view, role] : own) {
    sharded += shards.count(name);
    Shard shard = shards.contains(name) ? shards.at(name) : Shard{};
    for (std::size_t axis = shard.whole.size(); axis < view.shape.size(); ++axis) {
      shard.whole.push_back(view.shape[axis]);
      shard.offset.push_back(0);
    }
    model.tensors.push_back({name, {nullptr, view.dtype, shard.whole}, role});
    places.push_back(Note::array({shard.offset, view.shape}));
  }
  if (sharded < shards.size()) throw std::invalid_argument("a shard names no tensor of the model");
  coordinator::Spec spec;
  training::Tensors(model).describe(spec);

  const std::vector<Note> all = intercom.gather(Note::array({spec, places}));
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    const auto spec_of = [&](std::size_t one) { return all[one].at(0).get<coordinator::Spec>(); };
    if (const auto why = coordinator::difference(spec_of(rank), spec_of(0))) {
      throw Mismatch(log::printable(
          fmt::format("rank {} of this island has another model than its rank 0: {}", rank, *why)));
    }
  }
  for (const Tensor& whole : model.tensors) {
    Entry entry{whole};
    for (const Note& said : all) {
      const Note& place = said.at(1).at(entries_.size());
      entry.boxes.emplace_back(whole.view.shape, place.at(0).get<Shape>(),
                               place.at(1).get<Shape>());
    }
    check_cover(entry);
    entries_.push_back(std::move(entry));
  }

  std::size_t blocks = 0;
  for (const bool trained : {true, false}) {
    trained_bytes_ = bytes_;
    for (std::uint32_t index = 0; index < entries_.size(); ++index) {
      Entry& entry = entries_[index];
      if ((entry.whole.role == Role::trained) != trained) continue;
      entry.address = bytes_;
      entry.block = blocks;
      bytes_ += round_up(entry.whole.view.bytes(), kAlignment);
      blocks += round_up(entry.whole.view.count(), kernels::kBlock) / kernels::kBlock;
      by_address_.push_back(index);
    }
  }
}

std::span<const std::uint32_t> Atlas::from_address(std::size_t address) const {
  const auto ends_before = [&](std::uint32_t index) {
    return entries_[index].address + entries_[index].whole.view.bytes() <= address;
  };
  return {std::ranges::partition_point(by_address_, ends_before), by_address_.end()};
}

std::vector<Atlas::Slice> Atlas::slices(std::size_t rank, std::size_t from, std::size_t to) const {
  std::vector<Slice> found;
  for (const std::uint32_t index : from_address(from)) {
    const Entry& entry = entries_[index];
    if (entry.address >= to) break;
    const auto before = [&](std::size_t address) {
      const std::size_t bytes = std::max(address, entry.address) - entry.address;
      return entry.boxes[rank].before(bytes / entry.value_bytes());
    };
    if (const std::size_t first = before(from), end = before(to); first < end)
      found.push_back({index, first, end - first});
  }
  return found;
}

std::vector<TensorView> Atlas::views(std::byte* base, Place place, std::optional<Role> role) const {
  std::vector<TensorView> found;
  for (const auto& [whole, address, block, boxes] : entries_) {
    if (role.value_or(whole.role) == whole.role)
      found.emplace_back(base + address, whole.view.dtype, whole.view.shape, place);
  }
  return found;
}

}  // namespace libatoll::islands
