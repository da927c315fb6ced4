#include "training/saver.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "atoll/data_parallel.h"
#include "base/bytes.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/thread.h"
#include "group/session.h"
#include "kernels/codec.h"
#include "kernels/elsewhere.h"
#include "net/real/real_files.h"
#include "training/handover.h"
#include "training/shared_model.h"

namespace libatoll {
namespace training {
namespace {

using checkpoints::Damaged;
using checkpoints::Folder;
using checkpoints::Key;
using checkpoints::kModelPrefix;
using checkpoints::Reader;
using checkpoints::Snapshot;
using coordinator::Standing;

constexpr const char* kMomentumPrefix = "momentum/";
constexpr const char* kFeedbackObject = "error-feedback";
constexpr const char* kFeedbackPrefix = "feedback/";
constexpr const char* kFormArray = "state/form";
// With every byte escaped, its file's draft still has a name that file systems take.
constexpr std::size_t kLongestObjectName = 48;

coordinator::Spec description_of(const Tensors& tensors) {
  coordinator::Spec spec;
  tensors.describe(spec);
  return spec;
}

std::vector<Tensor> named(const Tensors& tensors, std::optional<Role> wanted = {}) {
  const std::vector<TensorView> views = tensors.all();
  std::vector<Tensor> found;
  for (std::size_t i = 0; const auto& [name, text] : description_of(tensors)) {
    const Role role = text.starts_with("trained")  ? Role::trained
                      : text.starts_with("frozen") ? Role::frozen
                                                   : Role::buffer;
    if (!wanted || role == wanted) found.push_back({name, views[i], role});
    ++i;
  }
  return found;
}

// Calls visit(name, shape, offset) for each array of a replica's shared model.
template <class Visit>
void for_each_trained_array(SharedModel& model, Visit visit) {
  std::size_t offset = 0;
  for (const auto& [name, view, role] : named(model.tensors(), Role::trained)) {
    visit(name, view.shape, offset);
    offset += (view.count() + kernels::kBlock - 1) / kernels::kBlock * kernels::kBlock * 4;
  }
}

// The same for its whole state.
template <class Visit>
void for_each_state_array(SharedModel& model, Visit visit) {
  for_each_trained_array(model, [&](const std::string& name, const Shape& shape, auto offset) {
    visit(kModelPrefix + name, shape, offset);
    visit(kMomentumPrefix + name, shape, model.replica().state_bytes() / 2 + offset);
  });
}

// The same with a view of each buffer's shared copy.
template <class Visit>
void for_each_shared_buffer(SharedModel& model, Visit visit) {
  std::byte* next = model.buffers().state().data();
  for (const auto& [name, view, role] : named(model.tensors(), Role::buffer)) {
    visit(kModelPrefix + name, TensorView{next, view.dtype, view.shape});
    next += view.bytes();
  }
}

// Also checks that a checkpoint can hold the model's names. Throws std::invalid_argument.
std::vector<checkpoints::Recipe> recipes_for(const Tensors& tensors, std::vector<Exported> wanted) {
  std::map<std::string, TensorView> views;
  const bool all = wanted.empty();
  for (const auto& [name, view, role] : named(tensors)) {
    if (!views.emplace(name, view).second || !checkpoints::is_utf8(name)) {
      throw std::invalid_argument(fmt::format(
          "a checkpoint needs a different name in UTF-8 for each tensor, and {:?} is not", name));
    }
    if (all) wanted.push_back({name, name});
  }
  std::vector<checkpoints::Recipe> recipes;
  std::set<std::string> seen;
  for (const auto& [name, tensor, dtype, shape] : wanted) {
    const auto found = views.find(tensor);
    if (found == views.end() || !seen.insert(name).second || !checkpoints::is_utf8(name)) {
      throw std::invalid_argument(fmt::format(
          "cannot export {:?}: it needs a name of its own in UTF-8, and a tensor of the model",
          name));
    }
    const TensorView& view = found->second;
    const std::string cast = checkpoints::label_of(view.dtype);
    recipes.push_back({name, kModelPrefix + tensor, cast, dtype.empty() ? cast : dtype,
                       shape.value_or(view.shape)});
    if (checkpoints::bytes_of(recipes.back().dtype, recipes.back().shape) != view.bytes()) {
      throw std::invalid_argument(
          fmt::format("cannot export {:?}: its dtype and shape do not fit {:?}", name, tensor));
    }
  }
  return recipes;
}

void require_same_model(const Reader& reader, std::string_view strategy, const Tensors& tensors) {
  const auto refuse = [&](std::string_view theirs, std::string_view ours) {
    throw Mismatch(log::printable(
        fmt::format("the checkpoint {} has {}, where this peer has {}. To start another run, give "
                    "it another folder",
                    reader.path(), theirs, ours)));
  };
  const checkpoints::Manifest& saved = reader.manifest();
  if (saved.strategy != strategy) refuse("the strategy " + saved.strategy, strategy);
  const coordinator::Spec own = description_of(tensors);
  const auto [theirs, ours] = std::ranges::mismatch(saved.model, own);
  const auto say = [](auto entry, const coordinator::Spec& spec) {
    return entry == spec.end() ? "no more tensors" : entry->first + " as " + entry->second;
  };
  if (theirs != saved.model.end() || ours != own.end()) {
    refuse(say(theirs, saved.model), say(ours, own));
  }
}

std::uint64_t frozen_content(const Tensors& tensors, std::uint64_t fingerprint) {
  std::string names;
  for (const auto& [name, text] : description_of(tensors)) names += name + text;
  return hash(std::as_bytes(std::span{names}), fingerprint);
}

void read_tensors(Reader& reader, const Tensors& tensors, Role role) {
  for (const Tensor& tensor : named(tensors, role)) {
    reader.read_into(kModelPrefix + tensor.name, tensor.view);
  }
}

void require_tensors(const Reader& reader, const Tensors& tensors, Role role) {
  for (const Tensor& tensor : named(tensors, role)) {
    reader.require(kModelPrefix + tensor.name, tensor.view.dtype, tensor.view.shape);
  }
}

std::string state_array(std::size_t index) { return fmt::format("state/{}", index); }

// `state` must live until the snapshot is taken.
void add_state(Snapshot& snapshot, ExtraState& state) {
  snapshot.add(kFormArray, {state.form.data(), DType::uint8, {std::ssize(state.form)}});
  for (std::size_t i = 0; i < state.arrays.size(); ++i) {
    snapshot.add(state_array(i), state.arrays[i]);
  }
}

void read_state(Reader& reader, const std::function<void(const Arrival&)>& allocate,
                const std::function<void()>& load) {
  const auto bytes = reader.read(kFormArray);
  const std::string form(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::vector<TensorView> arrays;
  while (reader.has(state_array(arrays.size()))) {
    arrays.push_back(reader.describe(state_array(arrays.size())));
  }
  if (allocate) {
    allocate({.arrays = arrays, .form = form});
  } else if (!arrays.empty()) {
    throw Mismatch(reader.path() + " has state beside the model, and this peer takes none");
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) reader.read_into(state_array(i), arrays[i]);
  if (load) load();
}

void check_object(const std::string& name, const Tracked& object) {
  if (name.empty() || name.size() > kLongestObjectName) {
    throw std::invalid_argument(fmt::format(
        "a tracked object needs a name of 1 to {} bytes, not {:?}", kLongestObjectName, name));
  }
  if (name == kFeedbackObject)
    throw std::invalid_argument(fmt::format("Atoll keeps the name {:?} for itself", name));
  if (!object.save || !object.allocate) {
    throw std::invalid_argument(fmt::format("the tracked {:?} needs save and allocate", name));
  }
}

void check_new_object(const CheckpointOptions& options, const std::string& name,
                      const Tracked& object) {
  check_object(name, object);
  if (options.tracked.contains(name)) {
    throw std::invalid_argument(fmt::format("an object named {:?} is tracked already", name));
  }
}

// The run is worth more than one peer's place in its data, so damage here does not stop it.
void restore_object(Folder& folder, const Key& limit, const std::string& name, Tracked& object) {
  try {
    folder.use_newest(folder.part_for(name), limit, [&](Reader& reader) {
      if (reader.path() == object.restored_from) return;
      reader.verify();
      read_state(reader, object.allocate, object.load);
      object.restored_from = reader.path();
    });
  } catch (const Damaged& damage) {
    log::warning("{}; {} starts afresh", damage.what(), name);
  }
}

void restore_feedback(Folder& folder, const Key& limit, SharedModel& model) {
  try {
    folder.use_newest(folder.part_for(kFeedbackObject), limit, [&](Reader& reader) {
      reader.verify();
      for_each_trained_array(model, [&](const std::string& name, const Shape& shape, auto offset) {
        reader.require(kFeedbackPrefix + name, DType::float32, shape);
        model.replica().write_feedback(offset, reader.read(kFeedbackPrefix + name));
      });
    });
  } catch (const Damaged& damage) {
    log::warning("{}; the error feedback starts afresh", damage.what());
  }
}

// Adds a float32 array to a snapshot, from an offset in the state, which the feedback follows.
using AddState = std::function<void(Snapshot&, const std::string&, const Shape&, std::size_t)>;

// An island's ranks each copy their own share, so that no process holds the whole.
AddState state_source(SharedModel& model, bool with_feedback) {
  const std::vector<TensorView> trained = model.tensors().with(Role::trained);
  if (kernels::Elsewhere* island = trained.empty() ? nullptr : trained[0].place.elsewhere) {
    return [read = island->copy_state(with_feedback)](Snapshot& to, auto& name, auto& shape,
                                                      auto offset) {
      to.borrow(name, DType::float32, shape, std::bind_front(read, offset));
    };
  }
  return [&replica = model.replica()](Snapshot& to, auto& name, auto& shape, auto offset) {
    to.add(name, DType::float32, shape, [&replica, offset](std::span<std::byte> bytes) {
      const std::size_t end = replica.state_bytes();
      offset < end ? replica.read_state(offset, bytes) : replica.read_feedback(offset - end, bytes);
    });
  };
}

Snapshot feedback_of(SharedModel& model, const AddState& add, const Standing& at,
                     ThreadPool& pool) {
  Snapshot snapshot;
  snapshot.manifest.at = at;
  for_each_trained_array(model, [&](const std::string& name, const Shape& shape, auto offset) {
    add(snapshot, kFeedbackPrefix + name, shape, model.replica().state_bytes() + offset);
  });
  snapshot.take(&pool);
  return snapshot;
}

// The program may change its working folder later.
Folder folder_for(Session& session, const CheckpointOptions& options) {
  const std::string& path = options.folder;
  if (path.find('\0') != std::string::npos) {
    throw std::invalid_argument("the name of the checkpoint folder holds a null character");
  }
  const auto& files = session.options().files;
  return {files ? files : net::real_files(),
          files ? path : std::filesystem::absolute(path).string(), session.self().slot,
          session.env().random_hex(4), options.suffix};
}

bool same_progress(const Standing& a, const Standing& b) {
  return a.run == b.run && a.round == b.round && a.step == b.step && a.cursor == b.cursor;
}

}  // namespace

Saver::Saver(Session& session, CheckpointOptions options)
    : session_(session),
      options_(std::move(options)),
      forked_(session.options().forked),
      last_time_(session.env().now()) {
  require(options_.every.count() >= 0, "checkpoint_every must be at least 0 seconds",
          options_.every.count());
  require(options_.keep >= 1, "checkpoint_keep must be at least 1", options_.keep);
  for (const auto& [name, object] : options_.tracked) check_object(name, object);
  if (options_.folder.empty()) return;
  folder_.emplace(folder_for(session, options_)).prepare();
}

Saver::~Saver() {
  if (!writer_) return;
  if (forked_()) {
    std::ignore = writer_.release();  // The thread is the parent's.
  } else {
    writer_->join();
  }
}

std::optional<Standing> Saver::load(std::string_view strategy, const Tensors& tensors,
                                    const std::function<void(Reader&)>& use) {
  if (!folder_) return std::nullopt;
  recipes_for(tensors, options_.exported);
  await_writer();
  try {
    folder_->use_newest({}, {}, [&](Reader& reader) {
      const checkpoints::Manifest& manifest = reader.manifest();
      if (manifest.at.step < 0 || manifest.at.cursor < 0) reader.fail("its step is negative");
      require_same_model(reader, strategy, tensors);
      require_tensors(reader, tensors, Role::buffer);
      reader.verify();
      use(reader);
      loaded_ = manifest.at;
      if (manifest.frozen.empty() || folder_->has(manifest.frozen)) saved_ = loaded_;
      log::info("loaded {}, which is at step {}", reader.path(), loaded_->step);
    });
  } catch (const Damaged& damage) {
    throw Error(fmt::format(
        "no checkpoint can be loaded: {}. Restore one, or empty the folder to go on without",
        damage.what()));
  }
  return loaded_;
}

// All checkpoints depend on that one file, so a peer that has the same tensors does without it.
std::optional<Reader> Saver::open_frozen(const Reader& shared, const Tensors& tensors,
                                         std::uint64_t fingerprint) {
  if (tensors.with(Role::frozen).empty()) return std::nullopt;
  const checkpoints::Manifest& manifest = shared.manifest();
  const bool same = manifest.frozen ==
                    Folder::frozen_name(Key::of(manifest.at), frozen_content(tensors, fingerprint));
  try {
    Reader frozen = folder_->open_frozen(shared);
    require_tensors(frozen, tensors, Role::frozen);
    frozen.verify();
    if (!same) return frozen;
  } catch (const Damaged& damage) {
    folder_->note_damaged(manifest.frozen);
    if (!same) throw;
    log::warning("{}; this peer has the same frozen tensors, and will save them again",
                 damage.what());
  }
  return std::nullopt;
}

std::optional<Standing> Saver::load(SharedModel& model) {
  return load("DiLoCo", model.tensors(), [&](Reader& reader) {
    auto frozen = open_frozen(reader, model.tensors(), model.frozen().fingerprint());
    for_each_state_array(model, [&](const std::string& name, const Shape& shape, auto offset) {
      reader.require(name, DType::float32, shape);
      if (const auto bytes = reader.read(name); !bytes.empty()) {
        model.replica().write_state(offset, bytes);
      }
    });
    // After this failure, an older checkpoint overwrites all of the state, or the peer gives up.
    if (model.replica().fingerprint() != reader.manifest().fingerprint) {
      reader.fail("its state is not the one that the run committed");
    }
    for_each_shared_buffer(model, std::bind_front(&Reader::read_into, &reader));
    if (!frozen) return;
    read_tensors(*frozen, model.tensors(), Role::frozen);
    model.frozen().capture();
  });
}

std::optional<Standing> Saver::load(Tensors& tensors, const DataParallelOptions& options) {
  return load("DataParallel", tensors, [&](Reader& reader) {
    require_tensors(reader, tensors, Role::trained);
    auto frozen = open_frozen(reader, tensors, fingerprint_of(tensors.with(Role::frozen)));
    read_tensors(reader, tensors, Role::trained);
    read_tensors(reader, tensors, Role::buffer);
    if (frozen) read_tensors(*frozen, tensors, Role::frozen);
    tensors.written();
    read_state(reader, options.allocate, options.load);
    tensors.locate();
  });
}

void Saver::restore_own(const Standing& now, SharedModel* model, const Choose& choose) {
  if (!folder_ || joined_) return;
  await_writer();
  joined_ = now;
  if (saved_ && same_progress(*saved_, now)) saved_ = now;
  for (auto& [name, object] : options_.tracked) {
    std::optional<Key> limit = Key::of(now);
    if (choose && object.settled)
      limit = choose(name, folder_->list(folder_->part_for(name), limit));
    if (limit) restore_object(*folder_, *limit, name, object);
  }
  has_feedback_ = model != nullptr && model->codec() == Compression::topk;
  if (has_feedback_) restore_feedback(*folder_, Key::of(now), *model);
  last_time_ = session_.env().now();
}

void Saver::track(const std::string& name, Tracked object) {
  check_new_object(options_, name, object);
  // A peer that came after the run's end has not joined, and stays at its checkpoint.
  if (const std::optional<Standing>& at = joined_ ? joined_ : loaded_) {
    await_writer();
    restore_object(*folder_, Key::of(*at), name, object);
  }
  options_.tracked.emplace(name, std::move(object));
}

bool Saver::due() const {
  return !options_.folder.empty() &&
         (options_.every.count() == 0 ||
          (writes_ == 0 && session_.env().now() - last_time_ >= options_.every));
}

void Saver::save(const Standing& at, SharedModel& model, bool last) {
  save(at, last, [&](Batch& batch) {
    const AddState add = state_source(model, has_feedback_);
    if (has_feedback_) {
      batch.emplace_back(Folder::name_of(Key::of(at), folder_->part_for(kFeedbackObject)),
                         feedback_of(model, add, at, session_.pool()));
    }
    Snapshot shared;
    shared.manifest = {
        .at = at, .strategy = "DiLoCo", .fingerprint = model.replica().fingerprint()};
    for_each_state_array(model, [&](const std::string& name, const Shape& shape, auto offset) {
      add(shared, name, shape, offset);
    });
    for_each_shared_buffer(model,
                           [&](const auto& name, const auto& view) { shared.add(name, view); });
    add_shared(batch, std::move(shared), model.tensors(), model.frozen().fingerprint(),
               [&] { model.locate(); });
  });
}

// A loop may write to tensors that have no gradient, as a teacher's, so they are hashed each time.
void Saver::save(const Standing& at, Tensors& tensors, const DataParallelOptions& options,
                 bool last) {
  save(at, last, [&](Batch& batch) {
    ExtraState state = options.save ? options.save() : ExtraState{};
    tensors.locate();
    Snapshot shared;
    shared.manifest = {.at = at, .strategy = "DataParallel"};
    for (const auto& [name, view, role] : named(tensors)) {
      if (role != Role::frozen) shared.add(kModelPrefix + name, view);
    }
    add_state(shared, state);
    add_shared(batch, std::move(shared), tensors, fingerprint_of(tensors.with(Role::frozen)),
               [] {});
  });
}

void Saver::save_own(const Standing& at, bool last) {
  save(at, last, [](Batch&) {});
}

// The shared state goes last, so that a checkpoint which can be found is complete.
void Saver::save(const Standing& at, bool last, const std::function<void(Batch&)>& shared) {
  if (options_.folder.empty()) return;
  await_writer();
  if (saved_ && same_progress(*saved_, at) && saved_->generation == at.generation) return;
  last_time_ = session_.env().now();
  unsettled_.reset();
  failure_.clear();
  try {
    Batch batch;
    add_tracked(batch, at, true);
    shared(batch);
    log::debug("copied the state of round {} in {:.3f} s", at.round,
               net::seconds(session_.env().now() - last_time_));
    saved_ = news_ = at;
    start(std::move(batch), at, last);
  } catch (const std::bad_alloc&) {
    saved_.reset();
    if (last) throw Error(fmt::format("there is no memory to save round {}", at.round));
    return log::warning("there is no memory to save round {}; training goes on", at.round);
  }
  if (!last) {
    unsettled_ = at;
    return;
  }
  await_writer();
  if (!failure_.empty()) throw Error(log::printable(failure_));
}

void Saver::end_pass() {
  const std::optional<Standing> at = std::exchange(unsettled_, std::nullopt);
  if (!at) return;
  Batch batch;
  add_tracked(batch, *at, false);
  if (!batch.empty()) start(std::move(batch), *at, false);
}

void Saver::add_tracked(Batch& batch, const Standing& at, bool all) {
  for (const auto& [name, object] : options_.tracked) {
    if (object.settled && !all) continue;
    ExtraState state = object.save();
    Snapshot snapshot;
    snapshot.manifest.at = at;
    add_state(snapshot, state);
    // An island's rank has no Turn.
    snapshot.take(all && options_.suffix.empty() ? &session_.pool() : nullptr);
    // Those that are taken again go first, so that they are freed first.
    batch.emplace(object.settled ? batch.end() : batch.begin(),
                  Folder::name_of(Key::of(at), folder_->part_for(name)), std::move(snapshot));
  }
}

void Saver::add_shared(Batch& batch, Snapshot shared, Tensors& tensors, std::uint64_t frozen,
                       const std::function<void()>& locate) {
  checkpoints::Manifest& manifest = shared.manifest;
  const Key key = Key::of(manifest.at);
  manifest.model = description_of(tensors);
  manifest.exported = recipes_for(tensors, options_.exported);
  shared.take(&session_.pool());
  if (!tensors.with(Role::frozen).empty()) {
    manifest.frozen = Folder::frozen_name(key, frozen_content(tensors, frozen));
  }
  if (!manifest.frozen.empty() && !folder_->has(manifest.frozen)) {
    locate();
    Snapshot snapshot;
    for (const Tensor& tensor : named(tensors, Role::frozen)) {
      snapshot.add(kModelPrefix + tensor.name, tensor.view);
    }
    snapshot.take(&session_.pool());
    batch.emplace_back(manifest.frozen, std::move(snapshot));
  }
  batch.emplace_back(Folder::name_of(key), std::move(shared));
}

void Saver::start(Batch batch, const Standing& at, bool last) {
  std::vector<std::string> parts;
  parts.reserve(options_.tracked.size());
  for (const auto& [name, object] : options_.tracked) parts.push_back(folder_->part_for(name));
  if (has_feedback_) parts.push_back(folder_->part_for(kFeedbackObject));
  const auto job = [this, batch = std::make_shared<Batch>(std::move(batch)), at, parts, last] {
    if (!failure_.empty()) return;  // Of the checkpoint that these files would belong to.
    write(*batch, at, parts);
    if (!failure_.empty() && !last) log::warning("{}; training goes on", failure_);
  };
  if (!session_.options().background) return job();

  const std::shared_ptr<std::thread> before(writer_.release());
  ++writes_;
  try {
    writer_ = std::make_unique<std::thread>(start_thread("atoll-save", [this, before, job] {
      if (before) before->join();
      job();
      --writes_;
    }));
  } catch (const std::system_error&) {
    --writes_;
    if (before) before->join();
    job();
  }
}

void Saver::write(Batch& batch, const Standing& at, const std::vector<std::string>& parts) {
  const auto start = std::chrono::steady_clock::now();
  try {
    folder_->sweep();
    for (auto& [name, snapshot] : batch) {
      Snapshot taken = std::move(snapshot);
      folder_->publish(name, taken);
    }
    log::debug("wrote {} files of round {} in {:.3f} s", batch.size(), at.round,
               net::seconds(std::chrono::steady_clock::now() - start));
  } catch (const std::exception& error) {
    saved_.reset();
    failure_ = fmt::format("round {} was not saved, and earlier checkpoints are intact: {}",
                           at.round, error.what());
  }
  const Key key = Key::of(at);
  try {
    batch.clear();
    if (failure_.empty()) {
      folder_->prune(key, options_.keep, parts);
    } else if (!folder_->has(Folder::name_of(key))) {
      // They would take the last of a disk that is nearly full.
      for (const std::string& part : parts) folder_->remove(Folder::name_of(key, part));
    }
  } catch (const std::exception& error) {
    log::warning("the checkpoint folder was not tidied: {}", error.what());
  }
}

void Saver::await_writer() {
  if (!writer_) return;
  for (int naps = 1; writes_ > 0; ++naps) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (naps % 100 == 0 && session_.options().check_interrupt) session_.options().check_interrupt();
    if (naps % 60'000 == 0) log::warning("still waiting for a write to {}", options_.folder);
  }
  std::exchange(writer_, nullptr)->join();
}

}  // namespace training

Tracked Tracked::of(std::vector<TensorView> arrays) {
  const auto allocate = [arrays](const Arrival& arrival) {
    const auto alike = [](const TensorView& a, const TensorView& b) {
      return a.dtype == b.dtype && a.shape == b.shape;
    };
    if (!std::ranges::equal(arrival.arrays, arrays, alike)) {
      throw Mismatch("tracked arrays differ in number, dtype or shape from those that were saved");
    }
    std::ranges::copy(arrays, arrival.arrays.begin());
  };
  return {[arrays = std::move(arrays)] { return ExtraState{.arrays = arrays}; }, allocate};
}

void CheckpointOptions::track(Group& group, const std::string& name, Tracked object) {
  training::check_new_object(*this, name, object);
  if (!folder.empty()) {
    checkpoints::Folder files = training::folder_for(group.session(), *this);
    const std::vector<checkpoints::Key> states = files.list({});
    if (!states.empty()) training::restore_object(files, states.front(), name, object);
  }
  tracked.emplace(name, std::move(object));
}

}  // namespace libatoll
