// Follows the --peer names that stand for many addresses, as a Kubernetes headless service does.
#pragma once

#include <set>

#include "sidecar/peers/links.h"

namespace kvside {

class DnsDiscovery {
 public:
  DnsDiscovery(const Config& config, Reactor& reactor, Links& links);

 private:
  struct Name {
    Address given;
    // Empty until the name has had several addresses. Until then, one link dials the name itself.
    std::set<std::string> hosts;
  };

  void look_up();
  void follow(Name& name, std::set<std::string> hosts);

  Links& links_;
  std::vector<Name> names_;
  Millis interval_;
  Timer timer_;
  std::optional<Background> resolver_;  // Only if there is a name.
};

}  // namespace kvside
