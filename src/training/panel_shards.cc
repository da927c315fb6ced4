// Every rule but Zeno. Each owner gets some chunks of all updates, and makes those of the result.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/bytes.h"
#include "group/transfer.h"
#include "kernels/sparse.h"
#include "robust/plan.h"
#include "training/panel.h"

namespace libatoll::training {
namespace {

class ShardedRule {
 public:
  ShardedRule(Panel& panel, const robust::Rule& rule)
      : panel_(panel),
        form_(panel.form),
        rule_(rule),
        self_(panel.wire.rank()),
        whole_(!robust::shards(rule)),
        stride_(whole_ ? 1 : panel.wire.size()),
        shards_(panel.candidates.size()),
        values_(panel.candidates.size()),
        room_(kernels::kMaxChunkBytes) {}

  void run() {
    scatter();
    const robust::Plan plan = robust::plan(rule_, shards_.size(), measure());
    const std::vector<double> scores = apply(plan);
    for (std::size_t i = 0; Candidate & one : panel_.candidates) {
      if (one.flaw.empty()) one.score = scores[i];
      if (one.flaw.empty() && !std::ranges::binary_search(plan.kept, i))
        one.rejection = fmt::format("{} chose other updates", rule_.description());
      ++i;
    }
    spread();
  }

 private:
  // Rank r has chunk r and every stride-th after it. Only the last of all is short.
  std::size_t bytes_of(std::size_t rank) const {
    std::size_t bytes = 0;
    for (std::size_t chunk = rank; rank < stride_ && chunk < form_.chunks(); chunk += stride_)
      bytes += form_.bytes(chunk);
    return bytes;
  }
  std::size_t chunk_at(std::size_t rank, std::size_t offset) const {
    return rank + offset / form_.bytes(0) * stride_;
  }
  ChunkSize sizes(std::size_t rank) const {
    return [this, rank, bytes = bytes_of(rank)](std::size_t offset) {
      return form_.bytes(chunk_at(rank, offset % bytes));
    };
  }

  void scatter() {
    std::vector<std::vector<std::size_t>> held(panel_.wire.size());
    for (std::size_t i = 0; const Candidate& one : panel_.candidates) {
      if (one.flaw.empty()) held[one.holder].push_back(i);
      if (one.flaw.empty() && !panel_.holds(one)) shards_[i].resize(bytes_of(self_));
      ++i;
    }
    Transfer transfer(panel_.wire);
    for (std::size_t rank = 0; rank < held.size(); ++rank) {
      if (rank == self_) continue;
      const auto give = [&, rank, bytes = bytes_of(rank)](std::size_t offset,
                                                          std::span<std::byte> room) {
        const Candidate& one = panel_.candidates[held[self_][offset / bytes]];
        return kernels::filled(
            codec_, {one.read(chunk_at(rank, offset % bytes), room.data()), room.size()});
      };
      const auto take = [&, rank, bytes = bytes_of(self_)](std::size_t offset,
                                                           std::span<const std::byte> chunk) {
        copy_bytes(shards_[held[rank][offset / bytes]].data() + offset % bytes, chunk);
      };
      transfer.add(Outgoing{rank, held[self_].size() * bytes_of(rank), give, sizes(rank)});
      transfer.add(Incoming{rank, held[rank].size() * bytes_of(self_), take, sizes(self_), codec_});
    }
    transfer.run(panel_.wire);
  }

  const std::byte* read(std::size_t index, std::size_t chunk, std::byte* room) const {
    const Candidate& one = panel_.candidates[index];
    return panel_.holds(one) ? one.read(chunk, room)
                             : shards_[index].data() + chunk / stride_ * form_.bytes(0);
  }
  void decode(std::size_t index, std::size_t chunk, float* values) {
    form_.decode(chunk, read(index, chunk, room_.data()), values);
  }

  // The result as a weighted sum, which it is unless the rule trims or is Custom.
  Panel::Terms terms_of(const robust::Plan& plan) const {
    Panel::Terms terms;
    for (std::size_t k = 0; k < plan.kept.size(); ++k) {
      terms.emplace_back(std::bind_front(&ShardedRule::read, this, plan.kept[k]),
                         plan.blend.mix.empty() ? 1 / static_cast<double>(plan.kept.size())
                                                : plan.blend.mix[0][k]);
    }
    return terms;
  }

  // Calls visit(chunk, its columns of all updates) for this rank's chunks. A rule that needs all
  // columns gets them at once, with no padding. An update with a flaw is NaN.
  template <class Visit>
  void for_each_shard(Visit visit) {
    const std::size_t end = self_ >= stride_ ? 0 : whole_ ? 1 : form_.chunks();
    std::vector<float> padded = form_.room();
    for (std::size_t chunk = self_; chunk < end; chunk += stride_) {
      robust::Shard shard{{.count = whole_ ? form_.total() : form_.count(chunk)}};
      for (std::size_t i = 0; i < values_.size(); ++i) {
        values_[i].resize(shard.updates.count, std::numeric_limits<float>::quiet_NaN());
        shard.updates.data.push_back(reinterpret_cast<const std::byte*>(values_[i].data()));
        if (!panel_.candidates[i].flaw.empty()) continue;
        if (!whole_) decode(i, chunk, values_[i].data());
        for (std::size_t each = 0; whole_ && each < form_.chunks(); ++each) {
          decode(i, each, padded.data());
          form_.pack(each, padded.data(), values_[i].data());
        }
      }
      visit(chunk, shard);
    }
  }

  // In rank order, so that all get the same bits.
  std::vector<double> add_up(const std::vector<double>& own) {
    std::vector<double> sum(own.size());
    for (const std::vector<double>& one : panel_.gather(own)) robust::add(sum, one);
    return sum;
  }

  robust::Measures measure() {
    robust::Measures sum(robust::measures_size(rule_, shards_.size()));
    if (robust::needs(rule_) != robust::Needs::nothing) {
      for_each_shard([&](std::size_t, const robust::Shard& shard) {
        robust::add(sum, robust::measure(rule_, shard, panel_.workspace));
      });
      sum = add_up(sum);
    }
    for (std::size_t i = 0; i < shards_.size(); ++i)
      sum[i] = panel_.candidates[i].flaw.empty() ? 0 : 1;
    return sum;
  }

  // Gives the scores. Those of a rule that has none are the distances from the result.
  std::vector<double> apply(const robust::Plan& plan) {
    std::vector<double> squares(shards_.size());
    const Panel::Terms terms = terms_of(plan);
    std::vector<float> out;
    std::vector<float> padded = form_.room();
    for_each_shard([&](std::size_t chunk, const robust::Shard& shard) {
      out.resize(shard.updates.count);
      auto* const bytes = reinterpret_cast<std::byte*>(out.data());
      robust::apply(rule_, plan, shard, bytes, panel_.workspace);
      if (plan.scores.empty())
        robust::add(squares, kernels::squares(shard.updates, bytes, panel_.workspace));
      std::byte* const wire = panel_.result + form_.offset(chunk);
      if (!whole_ && !panel_.stack(terms, chunk, wire)) form_.encode(chunk, out.data(), wire);
      for (std::size_t each = 0; whole_ && each < form_.chunks(); ++each) {
        form_.unpack(each, out.data(), padded.data());
        form_.encode(each, padded.data(), panel_.result + form_.offset(each));
      }
    });
    if (!plan.scores.empty()) return plan.scores;
    squares = add_up(squares);
    for (double& square : squares) square = std::sqrt(square);
    return squares;
  }

  void spread() {
    Transfer transfer(panel_.wire);
    for (std::size_t rank = 0; rank < panel_.wire.size(); ++rank) {
      if (rank == self_) continue;
      const auto give = [this](std::size_t offset, std::span<std::byte> room) {
        return kernels::filled(
            codec_, {panel_.result + form_.offset(chunk_at(self_, offset)), room.size()});
      };
      const auto take = [this, rank](std::size_t offset, std::span<const std::byte> chunk) {
        copy_bytes(panel_.result + form_.offset(chunk_at(rank, offset)), chunk);
      };
      transfer.add(Outgoing{rank, bytes_of(self_), give, sizes(self_)});
      transfer.add(Incoming{rank, bytes_of(rank), take, sizes(rank), codec_});
    }
    transfer.run(panel_.wire);
  }

  Panel& panel_;
  const Flat& form_;
  const Compression codec_ = form_.layout().codec();
  const robust::Rule& rule_;
  const std::size_t self_;
  const bool whole_;
  const std::size_t stride_;
  std::vector<std::vector<std::byte>> shards_;  // By candidate, of those that others hold.
  std::vector<std::vector<float>> values_;
  std::vector<std::byte> room_;
};

}  // namespace

void aggregate_in_shards(Panel& panel, const robust::Rule& rule) { ShardedRule(panel, rule).run(); }

}  // namespace libatoll::training
