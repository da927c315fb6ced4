#pragma once

#include <utility>

namespace libatoll {

/// Gives a variable a value until the end of a scope. The variable may be atomic.
template <class Variable, class T = Variable>
class ScopedValue {
 public:
  ScopedValue(Variable& variable, T value) : variable_(variable), before_(std::move(variable)) {
    variable = std::move(value);
  }
  ~ScopedValue() { variable_ = std::move(before_); }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;

 private:
  Variable& variable_;
  T before_;
};

}  // namespace libatoll
