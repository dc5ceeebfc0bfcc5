// Takes the endpoint, the region and the credentials from where AWS's own tools do. docs/storage.md has the order.
#pragma once

#include <map>

#include "sidecar/object_store/http_client.h"

namespace kvside::object_store {

// The text of the first element with this name in one of AWS's replies, or nothing.
std::string xml_value(const std::string& reply, const char* name);
// One line on a reply that is no success.
std::string cause_of(const HttpReply& reply);

class Aws {
 public:
  // Reads the variables and the files. Throws KVS_INVALID if they name no source of credentials.
  Aws();

  [[nodiscard]] const std::string& region() const { return region_; }
  // Empty unless the user has named one. `service` is "S3" or "STS".
  [[nodiscard]] std::string endpoint(const std::string& service) const;
  // What follows the name of a service in AWS's own hosts.
  [[nodiscard]] std::string domain() const;
  [[nodiscard]] std::string ca_file() const { return setting({"AWS_CA_BUNDLE"}, "ca_bundle"); }

  // Threads may share these two. The credentials are taken anew every few minutes, and after doubt().
  Credentials credentials(HttpClient& http, Tether& tether);
  void doubt();

 private:
  using Values = std::map<std::string, std::string>;

  [[nodiscard]] std::string variable(const std::string& name) const;
  // The first of the variables that is set, or else the profile's value.
  [[nodiscard]] std::string setting(std::initializer_list<std::string> variables, const std::string& key = "") const;
  [[nodiscard]] Values read_profile() const;
  [[nodiscard]] Credentials assume_role(HttpClient& http, Tether& tether) const;
  [[nodiscard]] Credentials ask_container(HttpClient& http, Tether& tether) const;

  Values variables_, profile_;
  std::string region_;
  std::function<Credentials(HttpClient&, Tether&)> source_;

  std::mutex mutex_;
  Credentials credentials_;
  Time renew_at_ = Time::min();
};

}  // namespace kvside::object_store
