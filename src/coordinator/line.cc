#include "coordinator/line.h"

#include "coordinator/machine.h"

namespace libatoll::coordinator {
namespace {

class PrivateLine final : public Line {
 public:
  explicit PrivateLine(std::string run_id) : machine_({}, {.run_id = std::move(run_id)}) {}

  void send(FromPeer message) override {
    Output output = machine_.on_message(1, std::move(message));
    for (Output::Letter& letter : output.letters) {
      stamp(letter.message, letter.to.front().second);
      arrived_.push_back(std::move(letter.message));
    }
    closed_ |= !output.disconnect.empty();
  }
  std::vector<ToPeer> receive() override { return std::exchange(arrived_, {}); }
  bool closed() const override { return closed_; }

 private:
  Machine machine_;
  std::vector<ToPeer> arrived_;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Line> make_private_line(std::string run_id, std::string name) {
  auto line = std::make_unique<PrivateLine>(std::move(run_id));
  line->send(Hello{.name = std::move(name)});
  return line;
}

}  // namespace libatoll::coordinator
