// Key files: making them, reading them as people save them, and changing them under a sidecar.
#include <sys/stat.h>

#include <boost/algorithm/hex.hpp>
#include <boost/algorithm/string.hpp>

#include "protocol/order.h"
#include "support/keyed_node.h"

namespace kvside::test {
namespace {

TEST(KeyFile, KeygenWritesANewPrivateKeyAndReplacesNone) {
  const Scratch scratch;
  const std::string path = rig::keygen(scratch / "key");
  const std::string line = run({"cat", path}).out;
  EXPECT_EQ(line.size(), 65);
  EXPECT_NE(line, new_key_line());
  EXPECT_EQ(run({"stat", "-c%a", path}).out, "600\n");
  EXPECT_TRUE(fails(run({program("kvctl"), "keygen", path}), 2, "exists"));
  EXPECT_EQ(run({"cat", path}).out, line);
  EXPECT_TRUE(fails(run({program("kvctl"), "keygen", scratch / "none/key"}), 2, "No such file"));
}

TEST(KeyFile, KeygenPrintsAKeyForADashAndWritesNoFile) {
  const Scratch scratch;
  const auto keygen = [&](const std::string& words) {
    return run({"sh", "-c", R"(cd "$1" && exec "$0" )" + words, program("kvctl"), scratch / "."});
  };
  const std::string line = keygen("keygen -").out;
  EXPECT_EQ(line.size(), 65);
  EXPECT_NE(line, keygen("keygen -").out);
  EXPECT_EQ(KeyedNode(line, "curve").fingerprints().size(), 8);

  const auto record = json_of(keygen("--json keygen -"));
  EXPECT_EQ(record.at("id"), Order(boost::algorithm::unhex(record.at("key").get<std::string>()), "", 0).signer());
  EXPECT_TRUE(fails(keygen("keygen - >/dev/full"), 2, "cannot write"));
  EXPECT_EQ(run({"ls", "-A", scratch / "."}).out, "");
}

TEST(KeyFile, IsReadAsEditorsSaveIt) {
  const std::string first = boost::trim_copy(new_key_line()), second = boost::trim_copy(new_key_line());
  const KeyedNode node(first + "\n" + second + "\n", "curve");
  const std::string both = node.fingerprints();
  ASSERT_EQ(both.size(), 17);
  for (const char* form : {"{0}\n{1}", "{0}\r\n{1}\r\n", "{0}\r{1}\r", "\xEF\xBB\xBF{0}\n\xEF\xBB\xBF{1}\n",
                           "\n\n  {0} \n\t\n{1}\t\n\n", "# in use\n{0}\n{1} # the next\n", "{2}\n{1}\n"}) {
    node.reload(second);
    node.reload(fmt::format(fmt::runtime(form), first, second, boost::to_upper_copy(first)));
    EXPECT_EQ(node.fingerprints(), both) << form;
  }
}

TEST(KeyFile, AFaultIsNamedAndTheKeyIsNot) {
  const Scratch scratch;
  const std::string key = boost::trim_copy(new_key_line());
  const auto is_refused_for = [&](const std::string& path, const std::string& cause) {
    const Outcome outcome = run(
        {program("kvsided"), "--dir", scratch / "cache", "--size=1m", "--listen=127.0.0.1:0", "--cluster-key", path});
    EXPECT_FALSE(contains(outcome.err, key.substr(1, 16)));
    return fails(outcome, 2, cause);
  };
  EXPECT_TRUE(is_refused_for(scratch / "none", "No such file"));
  EXPECT_TRUE(is_refused_for(scratch / "", "not a regular file"));
  EXPECT_TRUE(is_refused_for(scratch.write("key", "\n# none\n"), "holds no key"));
  EXPECT_TRUE(is_refused_for(scratch.write("key", "\r\n" + key.substr(1)), "63 digits on line 2"));
  EXPECT_TRUE(is_refused_for(scratch.write("key", key + key), "128 digits on line 1"));
  EXPECT_TRUE(is_refused_for(scratch.write("key", '"' + key + '"'), "other characters than hex digits on line 1"));
  EXPECT_TRUE(is_refused_for(scratch.write("key", std::string{'\xFF', '\xFE', 'a', '\0'}), "UTF-16"));
  EXPECT_TRUE(is_refused_for(scratch.write("key", boost::join(Words(9, key), "\n")), "limit of 8 keys"));
  ASSERT_EQ(chmod(scratch.write("key", key).c_str(), 0666), 0);
  EXPECT_TRUE(is_refused_for(scratch / "key", "written by every user"));
  EXPECT_FALSE(std::filesystem::exists(scratch / "cache"));
}

TEST(KeyFile, ABrokenOneLeavesARunningSidecarItsKeys) {
  const std::string key = new_key_line();
  const KeyedNode far(key, "tcp");
  far.client->store({"k"}, kKiB);
  far.scratch.write("key", key.substr(0, 20));
  far.sidecar.process().signal(SIGHUP);
  EXPECT_TRUE(far.has_logged("20 digits on line 1"));
  EXPECT_TRUE(KeyedNode(key, "tcp", {"--peer", far.address()}).client->read("k"));
}

}  // namespace
}  // namespace kvside::test
