// kvctl keygen, which needs no sidecar.
#include <fcntl.h>

#include <boost/algorithm/hex.hpp>
#include <iostream>

#include "base/posix.h"
#include "kvctl/commands.h"
#include "protocol/order.h"

namespace kvctl {
namespace {

void write_new_file(const std::string& path, const std::string& line) {
  const kvside::Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file && errno == EEXIST) {
    throw kvside::Error(KVS_INVALID, "'{}' exists, and may be a key in use; name a new file", path);
  }
  if (!file || write(file.get(), line.data(), line.size()) != std::ssize(line) || fsync(file.get()) != 0) {
    const std::string cause = std::generic_category().message(errno);
    if (file) unlink(path.c_str());
    throw kvside::Error(KVS_INVALID, "cannot write '{}': {}", path, cause);
  }
}

}  // namespace

int run_keygen(const Arguments& arguments) {
  const std::string& path = arguments.operands[0];
  std::string key(32, '\0');
  if (getentropy(key.data(), key.size()) != 0) kvside::throw_errno("cannot get random bytes");
  const std::string digits = boost::algorithm::hex_lower(key), id = kvside::Order(key, "", 0).signer();

  if (path != "-") {
    write_new_file(path, digits + "\n");
    confirm(arguments.style, {{"id", id}},
            "wrote a new key. For a cluster, give each kvsided a copy with --cluster-key.\n"
            "For an operator, keep it, and give each kvsided --operator " +
                id);
  } else if (arguments.style == Style::kJson) {
    print_record(arguments.style, {{"id", id}, {"key", digits}});
  } else {
    std::cout << digits << '\n';
  }
  return kExitDone;
}

}  // namespace kvctl
