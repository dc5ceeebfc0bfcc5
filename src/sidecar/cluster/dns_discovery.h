// Follows the --peer names that stand for many addresses, as a Kubernetes headless service does.
#pragma once

#include <set>

#include "sidecar/peers/links.h"

namespace kvside {

class DnsDiscovery {
 public:
  DnsDiscovery(const Config& config, Reactor& reactor, Links& links);
  DnsDiscovery(const DnsDiscovery&) = delete;
  DnsDiscovery& operator=(const DnsDiscovery&) = delete;
  ~DnsDiscovery();

 private:
  struct Watch;
  struct Name {
    Address given;
    std::set<std::string> hosts;  // Empty until it has stood for more than one. Until then it is a link of its own.
  };

  void follow(Name& name, std::set<std::string> hosts);

  Reactor& reactor_;
  Links& links_;
  std::vector<Name> names_;
  std::shared_ptr<Watch> watch_;  // Shared with a thread, which a name server can hold up for any time.
};

}  // namespace kvside
