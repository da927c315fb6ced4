#include "group/team.h"

#include <algorithm>
#include <map>
#include <set>

namespace libatoll {

using coordinator::PeerId;

Terrain::Terrain(const coordinator::View& view, const std::vector<PeerId>& members) {
  std::map<PeerId, std::string_view> names;
  for (const coordinator::Member& member : view.members) names[member.id] = member.contact.host;
  std::map<std::string_view, std::size_t> numbers;
  for (const PeerId id : members) {
    host.push_back(numbers.try_emplace(names[id], numbers.size()).first->second);
  }
  hosts = numbers.size();
}

engines::LinkFigures worse(const engines::LinkFigures& one, const engines::LinkFigures& other) {
  const auto [slower, faster] = std::minmax(one.bytes_per_second, other.bytes_per_second);
  return {std::max(one.round_trip, other.round_trip), slower > 0 ? slower : faster};
}

void Team::adopt(const coordinator::View& view, PeerId self) {
  members_.clear();
  for (const coordinator::Member& member : view.members) members_.push_back(member.id);
  if (!whole()) {
    const std::set<PeerId> present(members_.begin(), members_.end());
    members_ = chosen_;
    std::erase_if(members_, [&](PeerId id) { return !present.contains(id); });
  }
  terrain = Terrain(view, members_);

  const auto own = terrain.host.begin() + (std::ranges::find(members_, self) - members_.begin());
  rank = static_cast<int>(own - terrain.host.begin());
  size = static_cast<int>(members_.size());
  local_rank = static_cast<int>(std::count(terrain.host.begin(), own, *own));
  local_size = static_cast<int>(std::ranges::count(terrain.host, *own));
}

}  // namespace libatoll
