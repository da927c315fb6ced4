#pragma once

#include "group/wire.h"
#include "islands/bridge.h"

namespace libatoll::islands {

/// The first rank's side of an exchange over the ranks' bridges. It agrees with the other islands'
/// first ranks on whether all links are there, and builds them anew when the participants change.
class Crossing {
 public:
  Crossing(Session& session, Intercom& intercom) : session_(session), intercom_(intercom) {}

  /// For an attempt among islands that is open on that fragment. Gives false, as all participants
  /// then do, if it must go over the wire. Throws the Verdict on a bad update, and
  /// DeviceLinks::Failed if a link breaks.
  bool exchange(Wire& wire, coordinator::Epoch epoch, std::size_t fragment,
                const std::vector<bool>& contributes, std::span<const float> shares);
  /// Takes a rank's word on its part. Any thread may call it.
  void take_report(Bytes said);

 private:
  bool agree(Wire& wire, coordinator::Epoch epoch);
  void build(Wire& wire);
  Bridge::State state();
  void await_ends(Wire& wire);

  Session& session_;
  Intercom& intercom_;
  std::vector<coordinator::PeerId> participants_;  // Whom the bridges lead to.
  coordinator::Epoch built_ = 0;
  int builds_ = 0;  // For those participants, since an exchange last worked.
  std::optional<bool> was_direct_;

  std::mutex mutex_;  // Guards the rest.
  coordinator::Epoch epoch_ = 0;
  std::size_t ended_ = 0;
  std::uint64_t outcome_ = 0;
  std::uint64_t bytes_sent_ = 0;
  bool moved_ = false;
};

}  // namespace libatoll::islands
