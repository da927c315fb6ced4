#include "training/panel.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "group/exchange.h"
#include "kernels/sparse.h"

namespace libatoll::training {
namespace {

constexpr std::size_t kLongestStatement = 256 << 20;

// Every peer sends one text to all. Each frame's part is the text's length.
class Roundtable final : public Exchange {
 public:
  Roundtable(Wire& wire, std::vector<std::string>& texts)
      : wire_(wire), texts_(texts), ends_(wire.size()) {
    ends_[wire.rank()] = {0, true, true};
  }

  bool send() override {
    const auto own = std::as_bytes(std::span{texts_[wire_.rank()]});
    bool moved = false;
    for (std::size_t rank = 0; rank < ends_.size(); ++rank) {
      End& end = ends_[rank];
      const auto piece =
          own.subspan(end.offset, std::min(net::kChunkBytes, own.size() - end.offset));
      if (end.told || wire_.reserve(rank, piece.size()) == nullptr) continue;
      wire_.send(rank, own.size(), piece);
      end.offset += piece.size();
      end.told = end.offset == own.size();
      moved = true;
    }
    return moved;
  }

  bool receive() override {
    bool moved = false;
    for (std::size_t rank = 0; rank < ends_.size(); ++rank) {
      const auto frame = ends_[rank].heard ? std::nullopt : wire_.peek(rank);
      if (!frame) continue;
      std::string& text = texts_[rank];
      text.append(reinterpret_cast<const char*>(frame->bytes.data()), frame->bytes.size());
      wire_.require(text.size() <= frame->part && frame->part <= kLongestStatement, rank);
      ends_[rank].heard = text.size() == frame->part;
      wire_.release(rank);
      moved = true;
    }
    return moved;
  }

  bool done() const override {
    return std::ranges::all_of(ends_, [](const End& end) { return end.told && end.heard; });
  }

 private:
  struct End {
    std::size_t offset = 0;
    bool told = false;
    bool heard = false;
  };

  Wire& wire_;
  std::vector<std::string>& texts_;
  std::vector<End> ends_;
};

}  // namespace

// As CBOR, since a name may be any bytes.
Panel::Panel(Wire& attempt, const Flat& layout, Offers offers, std::byte* room)
    : wire(attempt), form(layout), result(room), workspace(attempt.pool()) {
  using nlohmann::json;
  json updates = json::array();
  for (const Offers::Update& one : offers.updates)
    updates.push_back(json::array({one.name, one.slot, one.guest, one.flaw}));
  json absences = json::array();
  for (const auto& [name, one] : offers.absent)
    absences.push_back(json::array({name, one.reason, one.late}));
  std::string own;
  json::to_cbor(json::array({updates, absences}), own);

  for (std::size_t rank = 0; const std::string& text : gather(std::move(own))) {
    const json said = json::from_cbor(text, true, false);
    wire.require(said.is_array(), rank);
    for (std::size_t i = 0; const json& one : said.at(0)) {
      Candidate& candidate = candidates.emplace_back();
      if (rank == wire.rank()) candidate.read = std::move(offers.updates[i++].read);
      one.at(0).get_to(candidate.name);
      one.at(1).get_to(candidate.slot);
      one.at(2).get_to(candidate.guest);
      candidate.rejection = one.at(3).get_to(candidate.flaw);
      candidate.holder = rank;
    }
    for (const json& one : said.at(1)) {
      const Offers::Absence absence{one.at(1).get<std::string>(), one.at(2).get<bool>()};
      Offers::Absence& known =
          absent.try_emplace(one.at(0).get<std::string>(), absence).first->second;
      if (known.late) known = absence;
    }
    ++rank;
  }
  std::ranges::sort(candidates, {},
                    [](const Candidate& one) { return std::tie(one.slot, one.name, one.holder); });
  // A guest that has changed its host may have left an update with each.
  std::set<std::string> names;
  std::erase_if(candidates, [&](const Candidate& one) {
    const auto absence = absent.find(one.name);
    const bool barred = one.guest && absence != absent.end() && !absence->second.late;
    return barred || !names.insert(one.name).second;
  });
  for (const std::string& name : names) absent.erase(name);
}

std::vector<std::string> Panel::gather(std::string own) {
  std::vector<std::string> all(wire.size());
  all[wire.rank()] = std::move(own);
  Roundtable(wire, all).run(wire);
  return all;
}

std::vector<std::vector<double>> Panel::gather(std::span<const double> own) {
  std::vector<std::vector<double>> all;
  for (const std::string& text :
       gather(std::string(reinterpret_cast<const char*>(own.data()), own.size_bytes()))) {
    wire.require(text.size() % sizeof(double) == 0, all.size());
    std::vector<double>& numbers = all.emplace_back(text.size() / sizeof(double));
    copy_bytes(reinterpret_cast<std::byte*>(numbers.data()), std::as_bytes(std::span{text}));
  }
  return all;
}

bool Panel::stack(const Terms& terms, std::size_t chunk, std::byte* to) {
  const kernels::Chunk blocks = form.layout().chunk(chunk);
  if (blocks.codec != Compression::topk || terms.size() > kernels::kMostLayers) return false;
  room_.resize(kernels::kMaxChunkBytes);
  kernels::sparse::clear(to);
  for (const auto& [read, weight] : terms)
    kernels::sparse::stack(blocks, read(chunk, room_.data()), weight, to);
  return true;
}

void Panel::share(std::vector<double>& table, std::size_t width) {
  std::vector<double> own;
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (holds(candidates[i / width])) own.push_back(table[i]);
  }
  const std::vector<std::vector<double>> all = gather(own);
  std::vector<std::size_t> next(all.size());
  for (std::size_t i = 0; i < table.size(); ++i) {
    const std::size_t holder = candidates[i / width].holder;
    wire.require(next[holder] < all[holder].size(), holder);
    table[i] = all[holder][next[holder]++];
  }
}

}  // namespace libatoll::training
