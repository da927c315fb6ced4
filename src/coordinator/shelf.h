#pragma once

#include <optional>
#include <string>

#include "atoll/error.h"

namespace libatoll::coordinator {

/// Another coordinator has taken over, or may have. This one must say nothing more.
class Deposed : public Error {
 public:
  using Error::Error;
};

/// Where a coordinator keeps its few named texts. Calls block the loop, so they are bounded. They
/// throw Error, naming the place.
class Shelf {
 public:
  virtual ~Shelf() = default;

  virtual std::optional<std::string> read(const std::string& name) = 0;
  /// Durably and all at once. May throw Deposed.
  virtual void write(const std::string& name, const std::string& text) = 0;
  /// For messages.
  virtual std::string place_of(const std::string& name) const = 0;
};

}  // namespace libatoll::coordinator
