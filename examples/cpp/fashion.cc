// Trains a classifier on Fashion-MNIST, with no Python:
//
//     atoll launch -n 4 build/fashion --data /usr/share/datasets/fashion-mnist
//
//   --strategy diloco|gossip
//   --defense none|zeno
//   --steps N      Of 8 images each, on every peer.
//   --faulty SLOT  That peer sends the opposite of its update, five times as long.
//   --kill SLOT    That peer gets SIGKILL halfway.

#include <atoll/atoll.h>

#include <csignal>
#include <cstdio>
#include <map>

#include "data.h"
#include "network.h"

namespace {

constexpr int kImagesInAStep = 8;
constexpr std::size_t kImagesToScore = 256;
constexpr float kRate = 0.01F;

using Arguments = std::map<std::string, std::string>;

Arguments parse(std::span<char*> words) {
  Arguments arguments{{"--data", ""},      {"--strategy", "diloco"}, {"--defense", "none"},
                      {"--steps", "4000"}, {"--faulty", "-1"},       {"--kill", "-1"}};
  bool valid = words.size() % 2 == 0;
  for (std::size_t at = 0; valid && at < words.size(); at += 2)
    valid = !arguments.insert_or_assign(words[at], words[at + 1]).second;
  const auto is = [&](const char* name, const char* one, const char* other) {
    return arguments[name] == one || arguments[name] == other;
  };
  if (!valid || arguments["--data"].empty() || !is("--strategy", "diloco", "gossip") ||
      !is("--defense", "none", "zeno")) {
    throw std::invalid_argument(
        "usage: fashion --data FOLDER [--strategy diloco|gossip] [--defense none|zeno] "
        "[--steps N] [--faulty SLOT] [--kill SLOT]");
  }
  return arguments;
}

class Peer {
 public:
  explicit Peer(Arguments arguments)
      : arguments_(std::move(arguments)),
        train_(arguments_["--data"], "train"),
        test_(arguments_["--data"], "t10k"),
        group_(atoll::connect()),
        random_(group_.slot()),
        network_(random_) {}

  void train() {
    if (arguments_["--strategy"] == "gossip") {
      atoll::Gossip run{group_,
                        network_.parameters(),
                        {.sync_every = 10,
                         .average_every = 500,
                         .on_round = report,
                         .defense = defense(),
                         .transform = fault()}};
      loop(run);
    } else {
      atoll::DiLoCo run{
          group_,
          network_.parameters(),
          {.sync_every = 100, .on_round = report, .defense = defense(), .transform = fault()}};
      loop(run);
    }
  }

 private:
  template <class Strategy>
  void loop(Strategy& run) {
    const std::int64_t steps = std::stoll(arguments_["--steps"]);
    for (const std::int64_t step : run.steps(steps)) {
      if (step >= steps / 2 && is_named_by("--kill")) std::raise(SIGKILL);
      const float rate = kRate * static_cast<float>(steps - step) / static_cast<float>(steps);
      for (int image = 0; image < kImagesInAStep; ++image) network_.learn(train_, draw(), rate);
      run.step();
    }
    run.finish();
    std::printf("accuracy %.4f, model %016jx\n", network_.accuracy(test_),
                std::uintmax_t{run.fingerprint()});
  }

  static void report(atoll::Run& run) {
    const auto round = run.last_round();
    if (!round || !run.is_leader()) return;
    std::string line = "step " + std::to_string(round->step) + ":";
    for (const std::string& name : round->contributors) line += ' ' + name;
    for (const auto& [name, reason] : round->rejected)
      line.append("; rejected ").append(name).append(" (").append(reason).append(")");
    std::puts(line.c_str());
    std::fflush(stdout);
  }

  // One peer draws the round's batch once all updates are in, and the others get it. Every peer has
  // the images, so a batch is their numbers.
  atoll::DefenseOptions defense() {
    if (arguments_["--defense"] == "none") return {};
    atoll::Tracked batch = atoll::Tracked::of({std::span{batch_}});
    batch.save = [this, save = batch.save] {
      for (std::int64_t& index : batch_) index = static_cast<std::int64_t>(draw());
      return save();
    };
    return {atoll::robust::Zeno(),
            {.loss = [this] { return network_.loss(train_, batch_); }, .batch = batch}};
  }

  atoll::Transform fault() {
    if (!is_named_by("--faulty")) return {};
    return [](std::span<float> update) {
      for (float& value : update) value *= -5;
    };
  }

  bool is_named_by(const char* option) { return std::stoi(arguments_[option]) == group_.slot(); }
  std::size_t draw() { return random_() % train_.size(); }

  Arguments arguments_;
  Images train_;
  Images test_;
  atoll::Group group_;
  std::mt19937 random_;
  Network network_;
  std::array<std::int64_t, kImagesToScore> batch_{};
};

}  // namespace

int main(int count, char** words) try {
  Peer peer{parse({words + 1, words + count})};
  peer.train();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
