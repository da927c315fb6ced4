#pragma once

#include "group/wire.h"

namespace libatoll {

/// A pattern of frames among the peers of a wire, as this peer sees it. No call blocks.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Each says whether anything moved. send() may come alone, and then writes no result.
  virtual bool send() = 0;
  virtual bool receive() = 0;
  virtual bool done() const = 0;

  void run(Wire& wire) {
    wire.drive([this] {
      const bool received = receive();
      const bool sent = send();
      if (done()) return Wire::Progress::done;
      return received || sent ? Wire::Progress::some : Wire::Progress::none;
    });
  }
};

}  // namespace libatoll
