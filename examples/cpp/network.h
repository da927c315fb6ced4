#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "data.h"

/// A classifier with one hidden layer. Its parameters lie end to end, so one span holds them.
class Network {
 public:
  explicit Network(std::mt19937& random) : values_((kPixels + 1 + kClasses) * kHidden) {
    std::normal_distribution<float> normal(0, 0.05F);
    for (float& value : values_) value = normal(random);
  }

  std::span<float> parameters() { return values_; }

  /// One step of SGD on one image.
  void learn(const Images& images, std::size_t index, float rate) {
    auto [hidden, error] = forward(images.pixels(index));
    error[images.label(index)] -= 1;
    Hidden back{};
    for (std::size_t label = 0; label < kClasses; ++label) {
      add(back.data(), error[label], row(kOutputs + label));
      add(row(kOutputs + label), -rate * error[label], hidden.data());
    }
    for (std::size_t unit = 0; unit < kHidden; ++unit) back[unit] *= hidden[unit] > 0 ? -rate : 0;
    add(row(kBias), 1, back.data());
    const auto pixels = images.pixels(index);
    for (std::size_t at = 0; at < kPixels; ++at) {
      if (pixels[at] != 0) add(row(at), brightness(pixels[at]), back.data());
    }
  }

  double loss(const Images& images, std::span<const std::int64_t> batch) {
    double sum = 0;
    for (const std::int64_t index : batch)
      sum -= std::log(forward(images.pixels(index)).chances[images.label(index)]);
    return sum / static_cast<double>(batch.size());
  }

  double accuracy(const Images& images) {
    double hits = 0;
    for (std::size_t index = 0; index < images.size(); ++index) {
      const auto chances = forward(images.pixels(index)).chances;
      hits += std::ranges::max_element(chances) == &chances[images.label(index)] ? 1 : 0;
    }
    return hits / static_cast<double>(images.size());
  }

 private:
  static constexpr std::size_t kHidden = 64;
  // The rows of the parameters: one for each pixel, the bias, and one for each class.
  static constexpr std::size_t kBias = kPixels;
  static constexpr std::size_t kOutputs = kBias + 1;

  using Hidden = std::array<float, kHidden>;
  struct Pass {
    Hidden hidden{};
    std::array<float, kClasses> chances{};
  };

  static float brightness(std::uint8_t pixel) { return static_cast<float>(pixel) / 255; }
  static void add(float* __restrict to, float factor, const float* __restrict from) {
    for (std::size_t unit = 0; unit < kHidden; ++unit) to[unit] += factor * from[unit];
  }
  float* row(std::size_t index) { return &values_[index * kHidden]; }

  Pass forward(std::span<const std::uint8_t> pixels) {
    Pass pass;
    add(pass.hidden.data(), 1, row(kBias));
    for (std::size_t at = 0; at < kPixels; ++at) {
      if (pixels[at] != 0) add(pass.hidden.data(), brightness(pixels[at]), row(at));
    }
    for (float& unit : pass.hidden) unit = std::max(unit, 0.0F);
    for (std::size_t label = 0; label < kClasses; ++label) {
      for (std::size_t unit = 0; unit < kHidden; ++unit)
        pass.chances[label] += row(kOutputs + label)[unit] * pass.hidden[unit];
    }
    const float highest = std::ranges::max(pass.chances);
    float sum = 0;
    for (float& chance : pass.chances) sum += chance = std::exp(chance - highest);
    for (float& chance : pass.chances) chance /= sum;
    return pass;
  }

  std::vector<float> values_;
};
