#include "coordinator/link_reports.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

namespace libatoll::coordinator {

void LinkReports::add(PeerId from, const Broken& broken) {
  if (broken.peer == from || !roster_.has(broken.peer)) return;
  const auto [report, news] =
      reports_.try_emplace(std::minmax(from, broken.peer), probes_ + 1, broken);
  // The end that heard nothing noticed first, whenever it gets to say so: the other only found the
  // link closed.
  if (broken.silent && !report->second.first.silent) report->second.first = broken;
  if (!news) return;
  ++probes_;
  roster_.send(from, Probe{probes_});
  roster_.send(broken.peer, Probe{probes_});
}

bool LinkReports::settled() const {
  return std::ranges::none_of(reports_, [this](const auto& report) {
    return roster_.at(report.first.first).in_view && roster_.at(report.first.second).in_view;
  });
}

void LinkReports::advance(const std::function<bool(PeerId)>& holds_model) {
  while (true) {
    std::erase_if(reports_, [this](const auto& report) {
      return !roster_.has(report.first.first) || !roster_.has(report.first.second);
    });
    if (reports_.empty()) return answered_.clear();

    std::map<PeerId, int> counts;
    std::set<PeerId> accused;
    std::set<PeerId> rivals;  // Holders with a broken link to another.
    for (const auto& [ends, link] : reports_) {
      if (std::min(answered_[ends.first], answered_[ends.second]) < link.probe) return;
      ++counts[ends.first];
      ++counts[ends.second];
      accused.insert(link.first.peer);
      if (holds_model(ends.first) && holds_model(ends.second))
        rivals.insert({ends.first, ends.second});
    }
    // A peer that was frozen for a while is never the first to notice that its links are gone.
    const auto blame = [&](const std::pair<const PeerId, int>& count) {
      const auto [id, links] = count;
      return std::tuple{rivals.contains(id),     !holds_model(id),     links,
                        !roster_.at(id).in_view, accused.contains(id), id};
    };
    const PeerId worst = std::ranges::max_element(counts, {}, blame)->first;
    const auto& [ends, link] = *std::ranges::find_if(reports_, [&](const auto& report) {
      return report.first.first == worst || report.first.second == worst;
    });
    // One whose links have never worked is better told so at once.
    const bool has_worked =
        link.first.had_worked || holds_model(worst) || roster_.at(worst).returning;
    roster_.evict(
        worst, has_worked ? Failure::removed : Failure::error,
        fmt::format("the link between {} and {} does not work ({}). Peers must be able "
                    "to reach each other; see ATOLL_LISTEN and ATOLL_ADVERTISE",
                    roster_.name(ends.first), roster_.name(ends.second), link.first.reason));
  }
}

}  // namespace libatoll::coordinator
