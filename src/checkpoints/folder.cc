#include "checkpoints/folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <thread>

#include "base/hash.h"
#include "base/log.h"

namespace libatoll::checkpoints {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kSuffix = ".safetensors";
constexpr std::string_view kDraftSuffix = ".part";
constexpr std::string_view kWriterMark = ".by-";
constexpr std::size_t kRunDigits = 8;
constexpr std::size_t kLongestName = 255;

// A writer whose draft has not grown for this long is not waited for.
constexpr auto kStalled = 20s;
// Where locks do not reach other machines, only age tells a dead writer from a live one.
constexpr auto kAbandoned = 5min;
constexpr auto kOrphaned = 1h;
constexpr int kMostListings = 8;

std::optional<Key> parse_name(const std::string& name, const std::string& part) {
  Key key;
  std::string_view rest = name;
  const auto take = [&](std::string_view before, std::int64_t& number) {
    if (!rest.starts_with(before)) return false;
    const auto [end, error] =
        std::from_chars(rest.data() + before.size(), rest.data() + rest.size(), number);
    rest.remove_prefix(end - rest.data());
    return error == std::errc{} && number >= 0;
  };
  if (!take("round-", key.round) || !take("-g", key.generation) || rest.empty()) return {};
  key.run = rest.substr(1, kRunDigits);
  return Folder::name_of(key, part) == name ? std::optional(key) : std::nullopt;
}

bool is_frozen_name(const std::string& name, const std::string& run) {
  return name.starts_with(fmt::format("frozen-{}-", run)) && name.ends_with(kSuffix) &&
         name.find('/') == std::string::npos;
}

}  // namespace

Key Key::of(const coordinator::Standing& at) {
  const auto digest = static_cast<std::uint32_t>(hash(std::as_bytes(std::span{at.run})));
  return {at.round, at.generation, fmt::format("{:08x}", digest)};
}

std::pair<std::string, std::string> split_path(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string::npos) return {".", path};
  return {path.substr(0, std::max<std::size_t>(slash, 1)), path.substr(slash + 1)};
}

Draft::Draft(net::Files& files, std::string path, const std::string& writer)
    : files_(files),
      final_(std::move(path)),
      draft_(fmt::format("{}{}{}{}", final_, kWriterMark, writer, kDraftSuffix)),
      output_(files.create(draft_)) {}

Draft::~Draft() {
  try {
    if (!published_) files_.remove(draft_);
  } catch (const std::exception& error) {
    log::write(log::Level::debug, error.what());
  }
}

void Draft::publish() {
  output_->sync();
  files_.rename(draft_, final_);
  published_ = true;
  files_.sync_folder(split_path(final_).first);
}

Folder::Folder(std::shared_ptr<net::Files> files, std::string path, int slot, std::string token,
               const std::string& suffix)
    : files_(std::move(files)),
      path_(std::move(path)),
      slot_(std::to_string(slot) + suffix),
      token_(std::move(token)) {
  while (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
}

std::string Folder::name_of(const Key& key, const std::string& part) {
  return fmt::format("round-{:08}-g{}-{}{}{}", key.round, key.generation, key.run, part, kSuffix);
}

std::string Folder::frozen_name(const Key& key, std::uint64_t content) {
  return fmt::format("frozen-{}-{:016x}{}", key.run, content, kSuffix);
}

bool Folder::is_own_name(const std::string& name) {
  if (name.starts_with("frozen-")) return is_frozen_name(name, name.substr(7, kRunDigits));
  const std::size_t dot = name.find('.');
  return dot != std::string::npos && parse_name(name.substr(0, dot).append(kSuffix), {});
}

std::string Folder::part_for(const std::string& object) const {
  std::string part = fmt::format(".slot-{}.", slot_);
  for (const char c : object) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
                       c == '-' || c == '_';
    part += plain ? std::string(1, c) : fmt::format("%{:02x}", static_cast<unsigned char>(c));
  }
  return part;
}

std::string Folder::writer() const { return fmt::format("{}-{}", slot_, token_); }

std::vector<std::string> Folder::names() const {
  return files_->list(path_).value_or(std::vector<std::string>{});
}

void Folder::prepare() {
  files_->make_folder(path_);
  sweep();
  const Draft probe(*files_, path_of("probe"), writer());
}

std::vector<Key> Folder::list(const std::string& part, const std::optional<Key>& limit) const {
  std::vector<Key> keys;
  for (const std::string& name : names()) {
    const std::optional<Key> key = parse_name(name, part);
    if (key && (!limit || (key->run == limit->run && *key <= *limit))) keys.push_back(*key);
  }
  std::ranges::sort(keys, std::greater{});
  return keys;
}

Reader Folder::open_frozen(const Reader& shared) const {
  const Manifest& manifest = shared.manifest();
  if (!is_frozen_name(manifest.frozen, Key::of(manifest.at).run) ||
      manifest.frozen.size() > kLongestName) {
    shared.fail("it names no file of frozen tensors");
  }
  return open(manifest.frozen);
}

bool Folder::has(const std::string& name) const {
  try {
    return !damaged_.contains(name) && files_->inspect(path_of(name));
  } catch (const Error&) {
    return false;
  }
}

bool Folder::use_newest(const std::string& part, const std::optional<Key>& limit,
                        const std::function<void(Reader&)>& use) {
  std::vector<std::string> faults;
  std::set<Key> tried;
  for (int listings = 1; listings <= kMostListings;) {
    const std::vector<Key> keys = list(part, limit);
    const auto key = std::ranges::find_if(keys, [&](const Key& k) { return !tried.contains(k); });
    if (key == keys.end()) break;
    tried.insert(*key);
    const std::string name = name_of(*key, part);
    try {
      Reader reader = open(name);
      if (Key::of(reader.manifest().at) != *key) reader.fail("its name is not its own");
      use(reader);
      for (const std::string& fault : faults) log::warning("{}; using {}", fault, reader.path());
      return true;
    } catch (const Damaged& damage) {
      if (const auto now = names(); std::ranges::find(now, name) == now.end()) {
        ++listings;  // Another peer has pruned it, so there is a newer one.
        continue;
      }
      damaged_.insert(name);
      faults.emplace_back(damage.what());
    }
  }
  if (faults.empty()) return false;
  throw Damaged(log::printable(fmt::format("{}", fmt::join(faults, "; "))));
}

bool Folder::holds(const std::string& name, const std::string& checksum) const {
  try {
    return !damaged_.contains(name) && open(name).checksum() == checksum;
  } catch (const Damaged&) {
    return false;
  }
}

// Of the live writers of one file, the one that has begun goes on, and else the first by name. Two
// that miss each other both write it, which does no harm.
bool Folder::other_goes_first(const std::string& name, const Draft& own) const {
  return std::ranges::any_of(names(), [&](const std::string& other) {
    const std::string path = path_of(other);
    if (!other.starts_with(name) || !other.ends_with(kDraftSuffix) || path == own.path()) {
      return false;
    }
    const auto facts = files_->inspect(path);
    return facts && facts->held && facts->age < kStalled && (facts->bytes > 0 || path < own.path());
  });
}

void Folder::publish(const std::string& name, Snapshot& snapshot) {
  const std::string checksum = snapshot.seal();
  Draft draft(*files_, path_of(name), writer());
  // The limit is for a file system whose clock is ahead of ours.
  const auto limit = std::chrono::steady_clock::now() + kAbandoned;
  while (other_goes_first(name, draft) && !holds(name, checksum) &&
         std::chrono::steady_clock::now() < limit) {
    std::this_thread::sleep_for(5ms);
  }
  if (holds(name, checksum)) return files_->sync_folder(path_);
  snapshot.write(draft.output());
  draft.publish();
  damaged_.erase(name);
}

void Folder::sweep() {
  const std::string own = fmt::format("{}{}-", kWriterMark, slot_);
  for (const std::string& name : names()) {
    const std::size_t mark = name.rfind(kWriterMark);
    if (mark == std::string::npos || !name.ends_with(kDraftSuffix)) continue;
    if (const std::string of = name.substr(0, mark); of != "probe" && !is_own_name(of)) continue;
    try {
      const auto facts = files_->inspect(path_of(name));
      if (facts && !facts->held &&
          (name.substr(mark).starts_with(own) || facts->age > kAbandoned)) {
        files_->remove(path_of(name));
      }
    } catch (const Error& error) {
      log::warning("{}", error.what());
    }
  }
}

// An object's file also stays while it is the one that a resume from one of `shared` would take.
std::vector<Key> Folder::prune_part(const std::string& part, const Key& now, std::size_t keep,
                                    const std::vector<Key>& shared) {
  std::vector<Key> kept;
  for (const Key& key : list(part, now)) {
    const std::string name = name_of(key, part);
    const bool needed = std::ranges::any_of(shared, [&](const Key& state) {
      return key <= state && (kept.empty() || kept.back() > state);
    });
    if (kept.size() >= keep && !needed) {
      files_->remove(path_of(name));
    } else if (!damaged_.contains(name)) {
      kept.push_back(key);
    }
  }
  return kept;
}

// The empty name stands for a state that cannot be read just now, and so may use any.
std::set<std::string> Folder::frozen_in_use(const Key& now) const {
  std::set<std::string> used;
  for (const Key& key : list({})) {
    if (key.run != now.run || damaged_.contains(name_of(key))) continue;
    try {
      const std::string name = open(name_of(key)).manifest().frozen;
      if (!name.empty()) used.insert(name);
    } catch (const Error&) {
      if (has(name_of(key))) used.emplace();
    }
  }
  return used;
}

void Folder::prune(const Key& now, std::size_t keep, const std::vector<std::string>& parts) {
  std::vector<std::string> frozen = names();
  std::erase_if(frozen, [&](const std::string& name) { return !is_frozen_name(name, now.run); });
  const std::set<std::string> before = frozen.size() > 1 ? frozen_in_use(now) : decltype(before){};

  const std::vector<Key> shared = prune_part({}, now, keep, {});
  for (const std::string& part : parts) prune_part(part, now, keep, shared);

  if (before.empty()) return;
  const std::set<std::string> after = frozen_in_use(now);
  for (const std::string& name : frozen) {
    if (after.contains(name) || after.contains({})) continue;
    // One that no state has named yet may be another writer's.
    const auto facts = files_->inspect(path_of(name));
    if (facts && (before.contains(name) || facts->age > kOrphaned)) files_->remove(path_of(name));
  }
}

}  // namespace libatoll::checkpoints
