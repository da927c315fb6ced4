#pragma once

#include <zlib.h>

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

constexpr std::size_t kPixels = std::size_t{28} * 28;
constexpr std::size_t kClasses = 10;

/// Fashion-MNIST's images and labels, from its IDX files.
class Images {
 public:
  /// `part` is "train" or "t10k".
  Images(const std::string& folder, const std::string& part)
      : pixels_(read(folder + '/' + part + "-images-idx3-ubyte.gz", 16)),
        labels_(read(folder + '/' + part + "-labels-idx1-ubyte.gz", 8)) {
    bool valid = size() > 0 && pixels_.size() == size() * kPixels;
    for (const std::uint8_t label : labels_) valid &= label < kClasses;
    if (!valid) throw std::runtime_error(folder + " does not hold Fashion-MNIST");
  }

  std::size_t size() const { return labels_.size(); }
  std::size_t label(std::size_t index) const { return labels_[index]; }
  std::span<const std::uint8_t> pixels(std::size_t index) const {
    return std::span{pixels_}.subspan(index * kPixels, kPixels);
  }

 private:
  static std::vector<std::uint8_t> read(const std::string& path, int header) {
    const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
    if (!file || gzseek(file.get(), header, SEEK_SET) != header)
      throw std::runtime_error("cannot read " + path);
    std::vector<std::uint8_t> bytes;
    std::vector<std::uint8_t> block(1 << 20);
    for (int count = 0; (count = gzread(file.get(), block.data(), block.size())) > 0;)
      bytes.insert(bytes.end(), block.begin(), block.begin() + count);
    return bytes;
  }

  std::vector<std::uint8_t> pixels_;
  std::vector<std::uint8_t> labels_;
};
