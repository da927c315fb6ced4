#pragma once

#include <compare>
#include <set>

#include "checkpoints/file.h"

namespace libatoll::checkpoints {

/// What a file's name says of the state in it.
struct Key {
  static Key of(const coordinator::Standing& at);

  std::int64_t round = 0;
  std::int64_t generation = 0;
  std::string run;  ///< A short hash of its id.

  auto operator<=>(const Key&) const = default;
};

/// A file that has its name only once it is whole and durable. Until then it is removed with this.
class Draft {
 public:
  /// `writer` is unique to this one, and ends the draft's name.
  Draft(net::Files& files, std::string path, const std::string& writer);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  const std::string& path() const { return draft_; }
  net::Files::Output& output() { return *output_; }
  void publish();

 private:
  net::Files& files_;
  std::string final_;
  std::string draft_;
  std::unique_ptr<net::Files::Output> output_;
  bool published_ = false;
};

/// The files of a folder of checkpoints, which other peers may be writing and pruning too:
///
///     round-R-gG-RUN.safetensors                the shared state
///     round-R-gG-RUN.slot-K.NAME.safetensors    one object of one slot
///     frozen-RUN-CONTENT.safetensors            frozen tensors, for any number of rounds
///
/// A `part` is what stands between the key and the suffix, and is empty for the shared state.
class Folder {
 public:
  /// `token` tells this writer from earlier ones of its slot. The `suffix` goes with the slot.
  Folder(std::shared_ptr<net::Files> files, std::string path, int slot = 0, std::string token = {},
         const std::string& suffix = {});

  static std::string name_of(const Key& key, const std::string& part = {});
  static std::string frozen_name(const Key& key, std::uint64_t content);
  /// Whether a checkpoint's file could have this name.
  static bool is_own_name(const std::string& name);
  std::string part_for(const std::string& object) const;
  std::string path_of(const std::string& name) const { return path_ + '/' + name; }

  /// Makes the folder, and throws unless a file can be made in it.
  void prepare();

  /// Newest first. With a `limit`, only those of its run that are not ahead of it.
  std::vector<Key> list(const std::string& part, const std::optional<Key>& limit = {}) const;
  Reader open(const std::string& name) const { return {*files_, path_of(name)}; }
  /// The file of frozen tensors that a shared state names.
  Reader open_frozen(const Reader& shared) const;
  /// Whether it is there, and not known to be damaged.
  bool has(const std::string& name) const;
  void note_damaged(const std::string& name) { damaged_.insert(name); }

  /// Calls `use` with each of list() until it does not throw Damaged, and warns of those before.
  /// Gives false if there is none, and throws Damaged if all are.
  bool use_newest(const std::string& part, const std::optional<Key>& limit,
                  const std::function<void(Reader&)>& use);

  /// Returns once the folder durably has this content under this name, whoever wrote it.
  void publish(const std::string& name, Snapshot& snapshot);
  void remove(const std::string& name) { files_->remove(path_of(name)); }
  /// Removes the drafts of writers that have died.
  void sweep();
  /// Keeps the newest `keep` of the shared state and of these parts, and all that is ahead of `now`
  /// or of another run.
  void prune(const Key& now, std::size_t keep, const std::vector<std::string>& parts);

 private:
  std::vector<std::string> names() const;
  std::string writer() const;
  bool holds(const std::string& name, const std::string& checksum) const;
  bool other_goes_first(const std::string& name, const Draft& own) const;
  std::vector<Key> prune_part(const std::string& part, const Key& now, std::size_t keep,
                              const std::vector<Key>& shared);
  std::set<std::string> frozen_in_use(const Key& now) const;

  std::shared_ptr<net::Files> files_;
  std::string path_;
  std::string slot_;
  std::string token_;
  std::set<std::string> damaged_;
};

/// Splits a file's path into its folder and its name.
std::pair<std::string, std::string> split_path(const std::string& path);

}  // namespace libatoll::checkpoints
