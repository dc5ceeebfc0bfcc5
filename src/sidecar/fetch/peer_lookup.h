// The task behind a lookup that also asks peers. It learns which objects a lock could get, and moves none.
#pragma once

#include "sidecar/fetch/context.h"

namespace kvside {

class PeerLookup final : public DirectoryUser {
 public:
  // Both this and the constructor take a byte for each object of the request, which is 1 if some tier has the object.
  using Done = std::function<void(std::string_view found, kvs_status shortfall)>;

  // The keys and the namespaces are those of the request of `caller`.
  PeerLookup(uint64_t id, Hold& hold, Caller caller, std::vector<NamespaceId> spaces, std::string found,
             FetchSources sources, Time deadline, Done done);

  void start(Time now);
  void follow(uint64_t search, const Leads& leads, Time now) override;
  void link_up(Link& link, Time now) override;
  void link_lost(Link& link, kvs_status why, Time now) override;
  void answered(Link& link, const Reply& reply, Time now) override;
  void tick(Time now) override;
  void cancel(Time /*now*/) override { end(); }

  [[nodiscard]] size_t final_items() const override { return 0; }
  [[nodiscard]] bool has_ended() const override { return !done_; }

 private:
  void ask(std::span<const LinkRef> links, Time now);
  void send(Link& link, Time now);
  void conclude(Time now);
  void end();

  std::vector<NamespaceId> spaces_;
  std::string found_;
  FetchSources sources_;
  Time deadline_;
  Done done_;
  std::vector<uint32_t> missing_;  // The keys that peers are asked for.
  std::vector<uint32_t> sought_;   // The entries that the directory is asked for.
  std::vector<LinkRef> asked_, awaited_;
  Leads leads_;
  bool is_searching_ = false;
  kvs_status shortfall_ = KVS_OK;
};

}  // namespace kvside
