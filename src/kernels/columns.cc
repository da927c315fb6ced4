#include "kernels/columns.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "kernels/blend.h"
#include "kernels/cpu/columns.h"
#include "kernels/gpu/module.h"

namespace libatoll::kernels {
namespace {

// Batcher's merge exchange, without the steps that only order the values that are trimmed.
std::vector<Comparator> sorting_network(std::size_t values, std::size_t trim) {
  if (trim == 0) return {};
  std::vector<Comparator> all;
  const auto count = static_cast<std::uint32_t>(values);
  const std::uint32_t top = std::bit_ceil(count) / 2;
  for (std::uint32_t bit = top; bit > 0; bit /= 2) {
    const auto pass = [&](std::uint32_t gap, std::uint32_t wanted) {
      for (std::uint32_t i = 0; i + gap < count; ++i) {
        if ((i & bit) == wanted) all.push_back({i, i + gap});
      }
    };
    pass(bit, 0);
    for (std::uint32_t reach = top; reach > bit; reach /= 2) pass(reach - bit, bit);
  }

  std::vector<bool> matters(values);
  for (std::size_t k = trim; k < values - trim; ++k) matters[k] = true;
  std::vector<Comparator> needed;
  std::ranges::reverse(all);
  for (const Comparator step : all) {
    if (!matters[step.low] && !matters[step.high]) continue;
    matters[step.low] = matters[step.high] = true;
    needed.push_back(step);
  }
  std::ranges::reverse(needed);
  return needed;
}

// The arrays that a Recipe points to.
struct Tables {
  Tables(const Rows& all, const Blend& how) {
    const std::size_t values = how.mix.empty() ? all.data.size() : how.mix.size();
    if (values < 2 * how.trim + (how.deviations == 0 ? 1 : 2)) {
      throw std::invalid_argument("a blend has too few values");
    }
    network = sorting_network(values, how.trim);
    if (how.mix.empty()) {
      rows = all.data;
    } else {
      list_terms(all, how.mix);
    }
    recipe = {.dtype = all.dtype,
              .count = all.count,
              .rows = rows.data(),
              .values = values,
              .starts = starts.empty() ? nullptr : starts.data(),
              .terms = terms.data(),
              .network = network.data(),
              .comparators = network.size(),
              .trim = how.trim,
              .deviations = how.deviations};
  }
  Tables(const Tables&) = delete;
  Tables& operator=(const Tables&) = delete;

  void list_terms(const Rows& all, const Matrix& mix) {
    std::vector<std::size_t> used;
    for (std::size_t k = 0; k < all.data.size(); ++k) {
      if (std::ranges::all_of(mix, [&](const auto& weights) { return weights.at(k) == 0; }))
        continue;
      used.push_back(k);
      rows.push_back(all.data[k]);
    }
    starts.push_back(0);
    for (const std::vector<double>& weights : mix) {
      for (std::size_t row = 0; row < used.size(); ++row) {
        if (weights[used[row]] != 0) terms.push_back({row, weights[used[row]]});
      }
      starts.push_back(terms.size());
    }
  }

  std::vector<const std::byte*> rows;
  std::vector<std::size_t> starts;
  std::vector<Term> terms;
  std::vector<Comparator> network;
  Recipe recipe{};
};

// Gathers a launch's arrays, so that one copy takes them to the device.
class Upload {
 public:
  template <class T>
  std::size_t add(const std::vector<T>& values) {
    const std::size_t offset = bytes_.size();
    const auto more = std::as_bytes(std::span(values));
    bytes_.insert(bytes_.end(), more.begin(), more.end());
    bytes_.resize((bytes_.size() + 7) / 8 * 8);
    return offset;
  }

  void send(const Place& place, Reusable& scratch) {
    base_ = scratch.fit(place, bytes_.size());
    copy(place, base_, bytes_.data(), bytes_.size());
  }

  template <class T>
  T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

 private:
  std::vector<std::byte> bytes_;
  std::byte* base_ = nullptr;
};

template <class T>
std::vector<T> download(const Place& place, const T* from, std::size_t count) {
  std::vector<T> values(count);
  copy(place, reinterpret_cast<std::byte*>(values.data()), reinterpret_cast<const std::byte*>(from),
       count * sizeof(T));
  return values;
}

bool blend_on_gpu(const Place& place, const Tables& tables, std::byte* out, Workspace& workspace) {
  Upload upload;
  const std::size_t flag = upload.add(std::vector<std::uint32_t>{0});
  const std::size_t rows = upload.add(tables.rows);
  const std::size_t starts = upload.add(tables.starts);
  const std::size_t terms = upload.add(tables.terms);
  const std::size_t network = upload.add(tables.network);
  upload.send(place, workspace.scratch);
  Recipe recipe = tables.recipe;
  recipe.rows = upload.at<const std::byte*>(rows);
  if (recipe.starts != nullptr) recipe.starts = upload.at<std::size_t>(starts);
  recipe.terms = upload.at<Term>(terms);
  recipe.network = upload.at<Comparator>(network);
  gpu::load_module().blend(place, recipe, out, upload.at<std::uint32_t>(flag));
  return download(place, upload.at<std::uint32_t>(flag), 1)[0] == 0;
}

// The host adds the slices up, so that their order is fixed.
std::vector<double> products_on_gpu(const Rows& rows, const std::byte* center, bool diagonal,
                                    Workspace& workspace) {
  const std::size_t side = rows.data.size();
  std::vector<double> all(diagonal ? side : side * side);
  if (rows.count == 0 || side == 0) return all;
  const std::size_t most = std::clamp<std::size_t>((128 << 10) / all.size(), 1, 1024);
  const std::size_t slices = std::clamp<std::size_t>(rows.count / 4096, 1, most);
  Upload upload;
  const std::size_t data = upload.add(rows.data);
  const std::size_t sums = upload.add(std::vector<double>(slices * all.size()));
  upload.send(rows.place, workspace.scratch);
  gpu::load_module().multiply(rows.place, {.dtype = rows.dtype,
                                           .count = rows.count,
                                           .rows = upload.at<const std::byte*>(data),
                                           .side = side,
                                           .center = center,
                                           .diagonal = diagonal,
                                           .slices = slices,
                                           .sums = upload.at<double>(sums)});
  const auto parts = download(rows.place, upload.at<double>(sums), slices * all.size());
  for (std::size_t i = 0; i < parts.size(); ++i) all[i % all.size()] += parts[i];
  return all;
}

}  // namespace

bool blend(const Rows& rows, const Blend& how, std::byte* out, Workspace& workspace) {
  const Tables tables(rows, how);
  if (rows.count == 0) return true;
  if (!rows.place.on_host()) return blend_on_gpu(rows.place, tables, out, workspace);
  return cpu::blend(tables.recipe, tables.rows.size(), out, workspace.pool);
}

std::vector<double> squares(const Rows& rows, const std::byte* origin, Workspace& workspace) {
  if (!rows.place.on_host()) return products_on_gpu(rows, origin, true, workspace);
  return cpu::squares(rows.dtype, rows.data, origin, rows.count, workspace.pool);
}

Matrix gram(const Rows& rows, const std::byte* origin, Workspace& workspace) {
  const Blend median{.trim = (std::max<std::size_t>(rows.data.size(), 1) - 1) / 2};
  std::vector<double> lower;
  if (rows.place.on_host()) {
    lower = cpu::gram(Tables(rows, median).recipe, origin, workspace.pool);
  } else {
    std::byte* const center = workspace.center.fit(rows.place, rows.count * size_of(rows.dtype));
    blend(rows, median, center, workspace);
    Rows all = rows;
    all.data.push_back(origin);
    lower = products_on_gpu(all, center, false, workspace);
  }
  const std::size_t side = rows.data.size() + 1;
  Matrix products(side, std::vector<double>(side));
  for (std::size_t i = 0; i < side; ++i) {
    for (std::size_t j = 0; j <= i; ++j) products[i][j] = products[j][i] = lower[i * side + j];
  }
  return products;
}

std::vector<bool> finite_rows(const Rows& rows, Workspace& workspace) {
  const std::vector<double> sums = squares(rows, nullptr, workspace);
  std::vector<bool> finite(sums.size());
  for (std::size_t k = 0; k < sums.size(); ++k) {
    finite[k] = std::isfinite(sums[k]);
    // Only in float64 can the squares of finite values overflow.
    if (std::isinf(sums[k]) && rows.dtype == DType::float64) {
      const TensorView row(const_cast<std::byte*>(rows.data[k]), rows.dtype,
                           {static_cast<std::int64_t>(rows.count)}, rows.place);
      finite[k] = std::isfinite(peak(row, workspace.pinned, workspace.pool));
    }
  }
  return finite;
}

}  // namespace libatoll::kernels
