#include "training/tensors.h"

#include <fmt/core.h>

#include <array>
#include <stdexcept>

namespace libatoll::training {
namespace {

constexpr std::array<std::string_view, 3> kRoles{"trained", "frozen", "buffer"};

}  // namespace

Tensors::Tensors(Model model) : model_(std::move(model)) {
  const Tensor* first = nullptr;
  for (const Tensor& tensor : model_.tensors) {
    if (tensor.role != Role::trained) continue;
    if (first == nullptr) first = &tensor;
    if (!is_floating(tensor.view.dtype)) {
      throw std::invalid_argument(fmt::format("{} is {}, and only floating types can be trained",
                                              tensor.name, to_string(tensor.view.dtype)));
    }
    if (tensor.view.place.gpu != first->view.place.gpu) {
      throw std::invalid_argument(tensor.name +
                                  " is on another device than the parameters before it");
    }
  }
}

void Tensors::locate() {
  if (!model_.locate) return;
  std::vector<TensorView> views = model_.locate();
  if (views.size() != model_.tensors.size()) {
    throw std::invalid_argument(
        fmt::format("the model had {} tensors when it joined the run, and has {} now",
                    model_.tensors.size(), views.size()));
  }
  for (std::size_t i = 0; i < views.size(); ++i) {
    Tensor& tensor = model_.tensors[i];
    const TensorView& was = tensor.view;
    if (views[i].dtype != was.dtype || views[i].shape != was.shape) {
      throw std::invalid_argument(
          fmt::format("{} was {} of shape {} when it joined the run, and is {} of shape {} now",
                      tensor.name, to_string(was.dtype), to_string(was.shape),
                      to_string(views[i].dtype), to_string(views[i].shape)));
    }
    if (views[i].place.gpu != was.place.gpu) {
      throw std::invalid_argument(
          tensor.name + " has moved to another device; move the model before it joins the run");
    }
    tensor.view = std::move(views[i]);
  }
}

std::vector<TensorView> Tensors::all() const {
  std::vector<TensorView> views;
  views.reserve(model_.tensors.size());
  for (const Tensor& tensor : model_.tensors) views.push_back(tensor.view);
  return views;
}

std::vector<TensorView> Tensors::with(Role role) const {
  std::vector<TensorView> views;
  for (const Tensor& tensor : model_.tensors) {
    if (tensor.role == role) views.push_back(tensor.view);
  }
  return views;
}

const std::string& Tensors::name_of_trained(std::size_t index) const {
  for (const Tensor& tensor : model_.tensors) {
    if (tensor.role == Role::trained && index-- == 0) return tensor.name;
  }
  throw std::invalid_argument("the model has no trained tensor with that index");
}

void Tensors::describe(coordinator::Spec& spec) const {
  for (const auto& [name, view, role] : model_.tensors) {
    spec.emplace_back(name,
                      fmt::format("{} {} of shape {}", kRoles.at(static_cast<std::size_t>(role)),
                                  to_string(view.dtype), to_string(view.shape)));
  }
}

void Tensors::written() const {
  if (model_.written) model_.written();
}

void Tensors::repair() const {
  if (model_.repair) model_.repair();
}

}  // namespace libatoll::training
