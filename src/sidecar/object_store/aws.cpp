#include "sidecar/object_store/aws.h"

#include <fmt/format.h>
#include <ini.h>

#include <boost/algorithm/string.hpp>
#include <fstream>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>
#include <sstream>

#include "base/bytes.h"

namespace kvside::object_store {
namespace {

// Temporary credentials last a quarter of an hour at least, and their issuers renew them five minutes ahead.
constexpr Millis kRenewal{240'000}, kRenewalRetry{10'000};
// A session token has some thousands of characters.
constexpr int kLineBytesMax = 1 << 16;
constexpr size_t kCauseBytesShown = 300;

std::string read_token(const std::string& path) {
  const std::ifstream file(path);
  if (!file) throw_errno("cannot read the token {:?}", path);
  return boost::trim_copy((std::ostringstream() << file.rdbuf()).str());
}

// A file that is missing has no values.
void read_section(const std::string& path, const std::vector<std::string>& sections,
                  std::map<std::string, std::string>& values) {
  const std::function<void(const char*, const char*, const char*)> take = [&](const char* section, const char* name,
                                                                              const char* value) {
    if (std::ranges::count(sections, boost::trim_copy(std::string(section))) != 0)
      values[boost::to_lower_copy(std::string(name))] = value;
  };
  const auto handler = [](void* user, const char* section, const char* name, const char* value) {
    (*static_cast<decltype(&take)>(user))(section, name, value);
    return 1;
  };
  ini_max_line = kLineBytesMax;
  const int line = ini_parse(path.c_str(), handler, const_cast<void*>(static_cast<const void*>(&take)));
  if (line > 0) throw Error(KVS_INVALID, "{:?}, line {}: write [profile] or name = value, in UTF-8", path, line);
  if (line < 0 && errno != ENOENT && errno != ENOTDIR && errno != EACCES) throw_errno("cannot read {:?}", path);
}

}  // namespace

std::string xml_value(const std::string& reply, const char* name) {
  pugi::xml_document document;
  document.load_buffer(reply.data(), reply.size());
  return document.find_node([&](pugi::xml_node node) { return std::string_view(node.name()) == name; }).child_value();
}

std::string cause_of(const HttpReply& reply) {
  if (reply.status == 0) return reply.text;
  const std::string code = xml_value(reply.text, "Code");
  const std::string said = code.empty() ? "" : fmt::format(" {}: {}", code, xml_value(reply.text, "Message"));
  return fmt::format("HTTP {}{}", reply.status, printable(said.substr(0, kCauseBytesShown)));
}

Aws::Aws() {
  for (char** next = environ; *next != nullptr; ++next) {
    const std::string_view line = *next, name = line.substr(0, line.find('='));
    if (name.size() < line.size() && (name.starts_with("AWS_") || name == "HOME"))
      variables_.emplace(name, boost::trim_copy(std::string(line.substr(name.size() + 1))));
  }
  profile_ = read_profile();
  region_ = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region");
  if (region_.empty()) region_ = "us-east-1";
  if (!boost::all(region_, boost::is_alnum() || boost::is_any_of("-_")))
    throw Error(KVS_INVALID, "{:?} is no region, such as us-east-1", region_);

  if (!variable("AWS_ACCESS_KEY_ID").empty()) {
    Credentials given{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"), variable("AWS_SESSION_TOKEN")};
    if (given.secret.empty()) throw Error(KVS_INVALID, "AWS_ACCESS_KEY_ID needs AWS_SECRET_ACCESS_KEY");
    source_ = [given](HttpClient& /*http*/, Tether& /*tether*/) { return given; };
  } else if (!setting({"AWS_WEB_IDENTITY_TOKEN_FILE"}, "web_identity_token_file").empty()) {
    if (setting({"AWS_ROLE_ARN"}, "role_arn").empty())
      throw Error(KVS_INVALID, "a web identity token needs AWS_ROLE_ARN");
    source_ = [this](HttpClient& http, Tether& tether) { return assume_role(http, tether); };
  } else if (profile_.contains("aws_access_key_id") && profile_.contains("aws_secret_access_key")) {
    source_ = [this](HttpClient& /*http*/, Tether& /*tether*/) {
      Values now = read_profile();
      return Credentials{now["aws_access_key_id"], now["aws_secret_access_key"], now["aws_session_token"]};
    };
  } else if (!variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").empty()) {
    source_ = [this](HttpClient& http, Tether& tether) { return ask_container(http, tether); };
  } else {
    throw Error(KVS_INVALID,
                "--object-store finds no credentials for S3: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_WEB_IDENTITY_TOKEN_FILE, or give the profile keys in a ~/.aws/credentials that kvsided can read");
  }
}

std::string Aws::variable(const std::string& name) const {
  const auto found = variables_.find(name);
  return found != variables_.end() ? found->second : "";
}

std::string Aws::setting(std::initializer_list<std::string> variables, const std::string& key) const {
  for (const std::string& name : variables) {
    if (!variable(name).empty()) return variable(name);
  }
  const auto found = profile_.find(key);
  return found != profile_.end() ? found->second : "";
}

Aws::Values Aws::read_profile() const {
  const auto given_or = [&](const std::string& name, const std::string& otherwise) {
    return variable(name).empty() ? otherwise : variable(name);
  };
  const std::string profile = given_or("AWS_PROFILE", "default"), home = variable("HOME") + "/.aws/";
  Values values;
  read_section(given_or("AWS_CONFIG_FILE", home + "config"), {"profile " + profile, profile}, values);
  read_section(given_or("AWS_SHARED_CREDENTIALS_FILE", home + "credentials"), {profile}, values);
  return values;
}

std::string Aws::endpoint(const std::string& service) const {
  const std::string url = setting({"AWS_ENDPOINT_URL_" + service, "AWS_ENDPOINT_URL"}, "endpoint_url");
  if (!url.empty() && !url.starts_with("http://") && !url.starts_with("https://"))
    throw Error(KVS_INVALID, "the endpoint of {} must begin with https:// or http://", service);
  return boost::trim_right_copy_if(url, boost::is_any_of("/"));
}

std::string Aws::domain() const {
  return region_ + (region_.starts_with("cn-") ? ".amazonaws.com.cn" : ".amazonaws.com");
}

Credentials Aws::assume_role(HttpClient& http, Tether& tether) const {
  const std::string session = setting({"AWS_ROLE_SESSION_NAME"}, "role_session_name"), url = endpoint("STS");
  const Body body = body_of(fmt::format(
      "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}&WebIdentityToken={}",
      escape(setting({"AWS_ROLE_ARN"}, "role_arn")), escape(session.empty() ? "kvside" : session),
      escape(read_token(setting({"AWS_WEB_IDENTITY_TOKEN_FILE"}, "web_identity_token_file")))));
  const HttpReply reply = http.send({.method = "POST",
                                     .url = (url.empty() ? "https://sts." + domain() : url) + "/",
                                     .headers = {"Content-Type: application/x-www-form-urlencoded"},
                                     .body = &body},
                                    tether);
  if (reply.status != 200) throw Error(KVS_SYSTEM, "STS gave no credentials: {}", cause_of(reply));
  return {xml_value(reply.text, "AccessKeyId"), xml_value(reply.text, "SecretAccessKey"),
          xml_value(reply.text, "SessionToken")};
}

Credentials Aws::ask_container(HttpClient& http, Tether& tether) const {
  HttpRequest request{.url = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI")};
  const std::string file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  const std::string token = file.empty() ? variable("AWS_CONTAINER_AUTHORIZATION_TOKEN") : read_token(file);
  if (!token.empty()) request.headers.push_back("Authorization: " + token);
  const HttpReply reply = http.send(request, tether);
  const auto json = nlohmann::json::parse(reply.text, nullptr, false);
  if (reply.status != 200 || !json.is_object())
    throw Error(KVS_SYSTEM, "the container's agent gave no credentials: {}", cause_of(reply));
  return {json.value("AccessKeyId", ""), json.value("SecretAccessKey", ""), json.value("Token", "")};
}

// The old ones may well be good for a while yet, so only the request that renews them waits for that, or fails by it.
Credentials Aws::credentials(HttpClient& http, Tether& tether) {
  std::unique_lock guard(mutex_);
  if (Clock::now() < renew_at_ && !credentials_.id.empty()) return credentials_;
  renew_at_ = Clock::now() + kRenewalRetry;
  if (!credentials_.id.empty()) guard.unlock();
  Credentials fresh = source_(http, tether);
  if (fresh.id.empty() || fresh.secret.empty()) throw Error(KVS_SYSTEM, "the credentials for S3 lack a key");
  if (!guard) guard.lock();
  renew_at_ = Clock::now() + kRenewal;
  return credentials_ = std::move(fresh);
}

void Aws::doubt() {
  const std::scoped_lock guard(mutex_);
  renew_at_ = Time::min();
}

}  // namespace kvside::object_store
