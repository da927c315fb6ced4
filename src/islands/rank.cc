#include "islands/rank.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/log.h"
#include "base/scope.h"
#include "kernels/device.h"

namespace libatoll::islands {
namespace {

using training::Termination;

constexpr std::array<std::string_view, 6> kCalls{
    "enter the run",  "start a pass of its loop", "take a step",
    "enter shared()", "compare its parameters",   "leave the run"};

Note binary_of(const TensorView& view) {
  std::vector<std::uint8_t> bytes(view.bytes());
  kernels::copy(view.place, reinterpret_cast<std::byte*>(bytes.data()),
                static_cast<const std::byte*>(view.data), bytes.size());
  return Note::binary(std::move(bytes));
}

Bytes bytes_of(const Note& note) { return std::as_bytes(std::span{note.get_binary()}); }

Note note_of(const ExtraState& state) {
  Note arrays = Note::array();
  for (const TensorView& view : state.arrays)
    arrays.push_back(Note::array({view.dtype, view.shape, binary_of(view)}));
  return Note::array({state.form, arrays});
}

void load(const Note& state, const Tracked& object) {
  std::vector<TensorView> arrays;
  for (const Note& one : state.at(1))
    arrays.emplace_back(nullptr, one.at(0).get<DType>(), one.at(1).get<Shape>());
  const auto form = state.at(0).get<std::string>();
  object.allocate({.arrays = arrays, .form = form});
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Bytes bytes = bytes_of(state.at(1).at(i).at(2));
    kernels::copy(arrays[i].place, static_cast<std::byte*>(arrays[i].data), bytes.data(),
                  bytes.size());
  }
  if (object.load) object.load();
}

// These list a struct's fields once for both ways.
auto fields_of(Round& r) {
  return std::tie(r.number, r.step, r.contributors, r.rejected, r.metrics, r.seconds, r.bytes_sent,
                  r.generation, r.scores);
}
auto fields_of(coordinator::Standing& at) {
  return std::tie(at.run, at.generation, at.round, at.step, at.cursor);
}

template <class Struct>
Note pack(Struct values) {
  return std::apply([](const auto&... field) { return Note::array({field...}); },
                    fields_of(values));
}

template <class Struct>
Struct unpack(const Note& note) {
  Struct values;
  std::size_t next = 0;
  std::apply([&](auto&... field) { (note.at(next++).get_to(field), ...); }, fields_of(values));
  return values;
}

const Island& island_in(const DiLoCoOptions& options) { return options.island.value(); }

CheckpointOptions own_checkpoints(const DiLoCoOptions& options) {
  if (options.offload == false) {
    throw std::invalid_argument(
        "an island keeps its shared model in host memory, so offload cannot be turned off");
  }
  CheckpointOptions own = options.checkpoint;
  own.suffix = island_in(options).suffix();
  return own;
}

}  // namespace

std::unique_ptr<training::Member> make_rank(DiLoCo* run, Group group, Model model,
                                            const DiLoCoOptions& options, MakePeer make_peer) try {
  return std::make_unique<Rank>(run, std::move(group), std::move(model), options,
                                std::move(make_peer));
} catch (...) {
  island_in(options).fail();
  throw;
}

Rank::Rank(DiLoCo* run, Group group, Model model, const DiLoCoOptions& options, MakePeer make_peer)
    : Member(std::move(group), options.weight, own_checkpoints(options)),
      run_(run),
      options_(options),
      intercom_(island_in(options).intercom()),
      atlas_(intercom_, model.tensors, options.shards),
      depot_(atlas_, intercom_),
      shards_(std::move(model), atlas_, depot_, intercom_),
      bridge_(depot_, intercom_),
      make_peer_(std::move(make_peer)) {
  if (atlas_.trained_bytes() == 0) throw std::invalid_argument("an island needs a tensor to train");
  if (&session_ != &island_in(options).group().session())
    throw std::invalid_argument("an island's run must have the island's group");
  intercom_.serve(std::bind_front(&Rank::handle, this));
}

Rank::~Rank() {
  if (intercom_.forked()) return;
  intercom_.close();
  peer_.reset();
  bridge_.close();
}

Answer Rank::handle(const Request& request, std::span<std::byte> room) {
  const auto op = static_cast<Op>(request.what);
  if (op < Op::read_own) return depot_.handle(request, room);
  if (op < Op::open_bridge) return shards_.handle(request, room);
  if (op < Op::exchanged) return bridge_.handle(request, room);
  crossing_->take_report(request.payload);
  return {};
}

training::Ballot Rank::attempt(Wire& /*wire*/, const coordinator::Begin& /*begin*/) {
  throw std::logic_error("only an island's peer takes part in a round");
}

void Rank::require_own_turn(std::string_view what) const {
  if (swapped_) throw Error(fmt::format("cannot {} inside shared()", what));
  Member::require_own_turn(what);
}

void Rank::join() { meet(Call::join); }
void Rank::finish() { meet(Call::finish); }

void Rank::step() {
  require_member();
  meet(Call::step);
}

std::optional<std::int64_t> Rank::next_step(std::int64_t total) {
  if (state_ != State::member || total < 0) return Member::next_step(total);
  require_own_turn("start a pass of the loop");
  has_loop_ = true;
  saver_.end_pass();
  const Note step = meet(Call::next_step, total);
  return step.is_null() ? std::nullopt : std::optional(step.get<std::int64_t>());
}

bool Rank::parameters_moved() {
  if (state_ != State::member || swapped_ || in_callback_) return false;
  return meet(Call::parameters_moved).get<bool>();
}

void Rank::await_flight() {
  if (!aloft_ || state_ != State::member) return;
  require_own_turn("enter shared()");
  meet(Call::await_flight);
}

// Except in a flight, the shared state changes only while the ranks meet. So one rank can do this
// alone.
void Rank::swap_shared(bool in) {
  if (swapped_ == in)
    throw Error(in ? "shared() cannot be nested" : "the shared model is not swapped in");
  if (!in) {
    shards_.swap_out();
  } else if (!depot_.is_clear()) {
    await_flight();
    try {
      shards_.swap_in(buffers_);
    } catch (...) {
      shards_.swap_out();
      throw;
    }
  }
  swapped_ = in;
}

void Rank::abandon() {
  if (intercom_.forked() || (state_ != State::member && state_ != State::joining)) return;
  intercom_.fail();
  if (peer_) peer_->abandon();
  state_ = State::left;
  leader_ = false;
  part();
}

void Rank::part() {
  intercom_.close();
  bridge_.close();
  if (peer_) session_.crossing = nullptr;
  depot_.clear();
  termination_.reset();
}

Note Rank::meet(Call call, std::int64_t argument) {
  Note result;
  bool terminated = false;
  try {
    const ScopedValue meeting(meeting_, true);
    const Note own = Note::array({call, argument, stopped_.load(), Termination::requested()});
    Note last;
    if (intercom_.rank() == 0) {
      await_ranks(own);
      result = lead(call, argument);
      stand_in_->release();
      save_ranks(peer_->state_ != State::member);
      last = Note::array({Order::go_on, standing(call == Call::await_flight), result});
      intercom_.tell_all(last);
    } else {
      intercom_.tell(0, own);
      while ((last = intercom_.hear(0)).at(0).get<Order>() != Order::go_on)
        intercom_.tell(0, obey(last.at(0).get<Order>(), last.at(1)));
    }
    adopt(last.at(1));
    result = last.at(2);
    state_ = last.at(1).at("state").get<State>();
    terminated = last.at(1).at("terminated").get<bool>();
  } catch (const Error&) {
    // The peer may know only that its group was closed, and the intercom why.
    const bool is_first = !intercom_.has_failed();
    abandon();
    if (!is_first) intercom_.check();
    throw;
  } catch (...) {
    abandon();
    throw;
  }
  if (state_ == State::member) return result;
  part();
  if (call == Call::step && terminated && !has_loop_) Termination::conclude();
  return result;
}

Note Rank::obey(Order order, const Note& detail) {
  const Validation& validation = options_.defense.validation;
  const ScopedValue calling(in_callback_, true);
  if (order == Order::locate) {
    shards_.locate();
    const std::lock_guard lock(mutex_);
    Note metrics = Note::array();
    for (const auto& [key, mean] : std::exchange(metrics_, {}))
      metrics.push_back(Note::array({key, mean.value, mean.count}));
    return metrics;
  }
  if (order == Order::send_in) {
    for (const Note& fragment : detail) shards_.send_in(fragment.get<std::size_t>());
  } else if (order == Order::take_out) {
    for (const Note& fragment : detail) shards_.take_out(fragment.get<std::size_t>());
    shards_.written();
  } else if (order == Order::repair) {
    shards_.repair();
  } else if (order == Order::take_batch) {
    if (intercom_.rank() != 0) load(detail, validation.batch);
  } else if (order == Order::score) {
    // At a guest's update, that may be only the update's fault.
    try {
      return validation.loss();
    } catch (const std::exception& error) {
      if (intercom_.rank() == 0) throw;
      return error.what();
    }
  } else if (order == Order::announce) {
    adopt(detail);
    if (options_.on_round) options_.on_round(*run_);
  } else if (order == Order::save) {
    saver_.save_own(unpack<coordinator::Standing>(detail.at(0)), detail.at(1).get<bool>());
  }
  return {};
}

void Rank::adopt(const Note& standing) {
  step_count_ = standing.at("step").get<std::int64_t>();
  cursor_ = standing.at("cursor").get<std::int64_t>();
  finished_ = standing.at("finished").get<bool>();
  slots_ = standing.at("slots").get<int>();
  leader_ = intercom_.rank() == 0 && standing.at("leads").get<bool>();
  aloft_ = standing.at("aloft").get<bool>();
  fingerprint_ = standing.at("fingerprint").get<std::uint64_t>();
  if (standing.at("terminated").get<bool>()) Termination::request();
  if (standing.contains("buffers")) {
    const Bytes bytes = bytes_of(standing.at("buffers"));
    buffers_.assign(bytes.begin(), bytes.end());
  }
  if (!standing.contains("holds")) return;
  holds_ = unpack<coordinator::Standing>(standing.at("holds"));
  {
    const std::lock_guard lock(mutex_);
    id_ = standing.at("id").get<std::string>();
    if (standing.contains("round")) last_round_ = unpack<Round>(standing.at("round"));
  }
  if (state_ != State::joining || holds_.run.empty()) return;
  state_ = State::member;
  termination_.emplace();
  restore_own();
}

// The ranks' optimizers must be of one round, or none is restored.
void Rank::restore_own() {
  using checkpoints::Key;
  saver_.restore_own(holds_, nullptr, [this](const std::string& name, std::vector<Key> keys) {
    const auto note_of = [](const Key& key) { return Note::array({key.round, key.generation}); };
    Note own = Note::array();
    for (const Key& key : keys) own.push_back(note_of(key));
    for (const Note& theirs : intercom_.gather(own)) {
      std::erase_if(keys, [&](const Key& key) {
        return std::find(theirs.begin(), theirs.end(), note_of(key)) == theirs.end();
      });
    }
    if (keys.empty() && peer_ && peer_->saver_.has_loaded()) {
      log::warning("the checkpoint has no {} for each rank of an island of {}, so it starts afresh",
                   name, intercom_.size());
    }
    return keys.empty() ? std::nullopt : std::optional(keys.front());
  });
}

void Rank::await_ranks(const Note& own) {
  const auto what = [](const Note& note) { return kCalls.at(note.at(0).get<std::size_t>()); };
  intercom_.check();
  for (std::size_t rank = 0; rank < intercom_.size(); ++rank) {
    const Note theirs = rank == 0 ? own : intercom_.hear(rank, what(own));
    if (theirs.at(0) != own.at(0) || theirs.at(1) != own.at(1)) {
      throw Mismatch(fmt::format(
          "rank {} of this island is to {}, where its rank 0 is to {}. All ranks must take the "
          "same steps; to leave early, call stop() on any",
          rank, what(theirs), theirs.at(0) != own.at(0) ? what(own) : "do so with another total"));
    }
    if (peer_ && theirs.at(2).get<bool>()) peer_->stopped_ = true;
    if (theirs.at(3).get<bool>()) Termination::request();
  }
}

Note Rank::lead(Call call, std::int64_t argument) {
  if (call == Call::join) make_peer();
  auto& stepper = dynamic_cast<Stepper&>(*peer_);
  try {
    if (call == Call::parameters_moved) return stepper.parameters_moved();
    if (call == Call::next_step) {
      const std::optional<std::int64_t> step = peer_->next_step(argument);
      return step ? Note(*step) : Note();
    }
    if (call == Call::join) peer_->join();
    if (call == Call::step) stepper.step();
    if (call == Call::await_flight) stepper.await_flight();
    if (call == Call::finish) peer_->finish();
  } catch (const Timeout&) {  // A peer that has lost its coordinator saves what it has.
    if (!intercom_.has_failed() && state_ == State::member) save_ranks(true);
    throw;
  }
  return {};
}

void Rank::make_peer() {
  const auto locate = [this] {
    for (const Note& metrics : command(Order::locate, {})) {
      for (const Note& one : metrics) {
        for (auto count = one.at(2).get<std::int64_t>(); peer_ && count > 0; --count)
          peer_->log(one.at(0).get<std::string>(), one.at(1).get<double>());
      }
    }
  };
  stand_in_.emplace(
      atlas_, depot_, intercom_,
      StandIn::Orders{locate, [this](const auto& some) { command(Order::send_in, some); },
                      [this](const auto& some) { command(Order::take_out, some); }});
  crossing_.emplace(session_, intercom_);
  Model model = stand_in_->model();
  model.repair = [this] { command(Order::repair, {}); };

  DiLoCoOptions options = options_;
  options.island.reset();
  options.shards.clear();
  options.offload.reset();
  options.checkpoint.tracked.clear();
  options.defense.validation = shared_validation();
  options.on_round = [this](DiLoCo&) {
    stand_in_->release();
    command(Order::announce, standing(false));
  };
  // This rank's loop may be waiting for the lost one, and the other peers must not wait for it.
  intercom_.on_failure([this] {
    try {
      intercom_.check();
    } catch (const std::exception& error) {
      log::warning("{} leaves the run: {}", session_.self().name, error.what());
    }
    session_.env().post([session = &session_] { session->tell(coordinator::Bye{}); });
    session_.close();
  });
  peer_ = make_peer_(std::move(model), std::move(options));
  session_.crossing = [this](Wire& wire, coordinator::Epoch epoch, const auto& contributes,
                             auto shares) {
    return crossing_->exchange(wire, epoch, stand_in_->selected(), contributes, shares);
  };
}

// Every rank scores on the round's batch, since a sharded model's forward pass needs them all.
Validation Rank::shared_validation() {
  const Validation& own = options_.defense.validation;
  Validation shared = own;
  if (own.loss) {
    shared.loss = [this] {
      stand_in_->lend();
      RunningMean mean;
      for (std::size_t rank = 0; const Note& loss : command(Order::score, {})) {
        if (loss.is_string())
          throw Error(loss.get<std::string>() + fmt::format(" (on rank {})", rank));
        mean.add(loss.get<double>());
        ++rank;
      }
      return mean.value;
    };
  }
  if (!own.batch.save) return shared;
  shared.batch.save = [this, &own] {
    ExtraState batch = own.batch.save();
    command(Order::take_batch, note_of(batch));
    return batch;
  };
  const auto batch = std::make_shared<ExtraState>();
  shared.batch.allocate = [&own, batch](const Arrival& arrival) {
    own.batch.allocate(arrival);
    *batch = {std::string(arrival.form), {arrival.arrays.begin(), arrival.arrays.end()}};
  };
  shared.batch.load = [this, &own, batch] {
    command(Order::take_batch, note_of(*batch));
    if (own.batch.load) own.batch.load();
  };
  return shared;
}

std::vector<Note> Rank::command(Order order, const Note& detail) {
  if (!meeting_) {
    throw Error(
        "a round with overlap needed all of this island's ranks while the first was in a call of "
        "the group. Make such calls in on_round");
  }
  intercom_.tell_all(Note::array({order, detail}));
  std::vector<Note> answers;
  std::exception_ptr thrown;
  try {
    answers.push_back(obey(order, detail));
  } catch (const std::exception&) {
    if (order != Order::score) throw;
    thrown = std::current_exception();
  }
  for (std::size_t rank = 1; rank < intercom_.size(); ++rank)
    answers.push_back(intercom_.hear(rank));
  if (thrown) std::rethrow_exception(thrown);
  return answers;
}

Note Rank::standing(bool afresh) {
  training::Sharer& peer = *peer_;
  const auto& stepper = dynamic_cast<Stepper&>(peer);
  Note said{{"state", peer.state_},
            {"step", peer.step_count()},
            {"cursor", peer.cursor_},
            {"finished", peer.finished_.load()},
            {"slots", peer.slots()},
            {"leads", peer.leader_.load()},
            {"aloft", stepper.is_aloft()},
            {"fingerprint", stepper.fingerprint()},
            {"terminated", Termination::requested()}};
  const std::lock_guard lock(peer.mutex_);
  const std::pair now(peer.heard_, peer.last_round_ ? peer.last_round_->number : 0);
  if (stepper.is_aloft() || (std::exchange(told_, now) == now && !afresh)) return said;
  said["holds"] = pack(peer.holds_);
  said["id"] = peer.id_;
  if (peer.last_round_) said["round"] = pack(*peer.last_round_);
  if (!peer.model_) return said;
  if (const auto shared = peer.model_->buffers().state(); !std::ranges::equal(shared, buffers_))
    said["buffers"] =
        binary_of(std::span{reinterpret_cast<std::uint8_t*>(shared.data()), shared.size()});
  return said;
}

// The peer's writer reads from the ranks, so they stay until it is done.
void Rank::save_ranks(bool last) {
  if (last) peer_->saver_.await_writer();
  if (const auto at = peer_->saver_.take_news())
    command(Order::save, Note::array({pack(*at), last}));
}

}  // namespace libatoll::islands
