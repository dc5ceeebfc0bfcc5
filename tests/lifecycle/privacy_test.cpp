// Who may use a sidecar's directory, and which directories a sidecar refuses.
#include <grp.h>
#include <sys/stat.h>

#include "support/harness.h"

namespace kvside::test {
namespace {

constexpr uid_t kSomeUser = 61001, kAnotherUser = 61002;
constexpr gid_t kSomeGroup = 61003, kAnotherGroup = 61004;

class Privacy : public testing::Test {
 protected:
  void SetUp() override {
    if (chown(scratch_.write("probe", "").c_str(), kSomeUser, kSomeGroup) != 0) GTEST_SKIP() << "needs to be root";
    ASSERT_EQ(chmod((scratch_ / "").c_str(), 01777), 0);
  }

  // A rig::Sidecar would choose its own directory.
  [[nodiscard]] Words kvsided(const std::string& dir, Words flags = {}) const {
    flags.insert(flags.begin(), {program("kvsided"), "--size=1m", "--dir", scratch_ / dir});
    return flags;
  }
  // Whether that user can store an object, and whether it can read the arena's file.
  [[nodiscard]] std::pair<bool, bool> can_use(uid_t user, gid_t group) const {
    const auto succeeds = [&](const std::function<bool()>& act) {
      return Process([&] {
               return setgroups(0, nullptr) == 0 && setgid(group) == 0 && setuid(user) == 0 && act() ? 0 : 1;
             }).wait() == 0;
    };
    const bool can_read = succeeds([&] { return access((scratch_ / "cache/arena").c_str(), R_OK) == 0; });
    const auto stores = [&] {
      return Client(scratch_ / "cache", can_read ? 20000 : 50).put({std::to_string(random_id())}, {"v"}) == KVS_OK;
    };
    return {succeeds(stores), can_read};
  }
  static bool is_ready(const Process& sidecar) {
    return eventually([&] { return contains(sidecar.err(), "ready in"); });
  }

  static constexpr std::pair<bool, bool> kAll{true, true}, kNothing{false, false};
  Scratch scratch_;
};

TEST_F(Privacy, ANewDirectoryIsItsOwnersAloneUntilAGroupIsNamed) {
  const mode_t before = umask(0);
  Process alone(kvsided("cache"));
  umask(before);
  ASSERT_TRUE(is_ready(alone));
  EXPECT_EQ(run({"stat", "-c%a", scratch_ / "cache"}).out, "700\n");
  EXPECT_EQ(can_use(kSomeUser, getegid()), kNothing);
  alone.stop(SIGKILL);

  const Process shared(kvsided("cache", {"--group", std::to_string(kSomeGroup)}));
  ASSERT_TRUE(is_ready(shared));
  EXPECT_EQ(can_use(kSomeUser, kSomeGroup), kAll);
  EXPECT_EQ(can_use(kAnotherUser, kSomeGroup), kAll);
  EXPECT_EQ(can_use(kAnotherUser, kAnotherGroup), kNothing);
}

TEST_F(Privacy, TheFilesAreForTheGroupThatMayWriteTheDirectory) {
  const std::string dir = scratch_ / "cache";
  ASSERT_EQ(run({"install", "-d", "-m775", "-g", std::to_string(kSomeGroup), dir}).status, 0);
  Process shared(kvsided("cache"));
  ASSERT_TRUE(is_ready(shared));
  EXPECT_EQ(can_use(kSomeUser, kSomeGroup), kAll);
  EXPECT_EQ(can_use(kSomeUser, getegid()), kNothing);
  shared.stop(SIGKILL);

  ASSERT_EQ(chmod(dir.c_str(), 0755), 0);
  const Process alone(kvsided("cache"));
  ASSERT_TRUE(is_ready(alone));
  EXPECT_EQ(can_use(kSomeUser, kSomeGroup), kNothing);
}

TEST_F(Privacy, WhatAnotherUserHasPlantedIsRefusedAndLeftAlone) {
  const Outcome planted =
      run({"sh", "-ec", R"(cd "$0"; mkdir theirs ours open holed; ln -s ours link; ln -s theirs/x detour
    mkdir theirs/x; touch holed/lock; chown -h "$1" theirs link holed/lock; chmod 1777 open)",
           scratch_ / "", std::to_string(kSomeUser)});
  ASSERT_EQ(planted.status, 0) << planted.err;
  const std::string listing = run({"find", scratch_ / ""}).out;
  for (const char* dir : {"theirs", "theirs/new/cache", "link", "link/", "detour", "holed"}) {
    EXPECT_TRUE(fails(run(kvsided(dir)), 2, "belongs to user 61001")) << dir;
  }
  EXPECT_TRUE(fails(run(kvsided("open")), 2, "every user can write"));
  EXPECT_EQ(run({"find", scratch_ / ""}).out, listing);
  EXPECT_TRUE(is_ready(Process(kvsided("open/cache"))));
}

// A sidecar that kSomeUser runs, from a copy of the program that every user can reach.
class ForeignSidecar : public Privacy {
 protected:
  [[nodiscard]] Words of_some_user(const std::string& dir, Words flags = {}) const {
    Words words = kvsided(dir, std::move(flags));
    std::filesystem::copy_file(words[0], scratch_ / "kvsided", std::filesystem::copy_options::skip_existing);
    words[0] = scratch_ / "kvsided";
    words.insert(words.begin(), {"setpriv", "--pdeathsig=KILL", "--clear-groups", fmt::format("--reuid={}", kSomeUser),
                                 fmt::format("--regid={}", kSomeGroup)});
    return words;
  }
};

TEST_F(ForeignSidecar, AClientRefusesItWhateverItsPermissions) {
  const Process planted(of_some_user("cache"));
  ASSERT_TRUE(is_ready(planted));
  std::filesystem::create_symlink(scratch_ / "cache", scratch_ / "our link");
  for (const char* dir : {"cache", "our link"}) {
    EXPECT_TRUE(fails(run({program("kvctl"), "--dir", scratch_ / dir, "ping"}), 3, "belongs to user 61001")) << dir;
  }
  ASSERT_EQ(run({"chmod", "-R", "a+rwX", scratch_ / "cache"}).status, 0);
  EXPECT_EQ(can_use(kAnotherUser, kAnotherGroup), std::pair(false, true));
  EXPECT_EQ(can_use(kAnotherUser, kSomeGroup), std::pair(false, true));
  EXPECT_EQ(can_use(kSomeUser, kSomeGroup), kAll);
}

TEST_F(ForeignSidecar, ItServesTheGroupThatItWasOpenedTo) {
  const Process shared(of_some_user("cache", {"--group", std::to_string(kSomeGroup)}));
  ASSERT_TRUE(is_ready(shared));
  EXPECT_EQ(can_use(kAnotherUser, kSomeGroup), kAll);
}

TEST_F(ForeignSidecar, AGroupOfTheSystemVouchesOnlyForADirectoryThatTheClientNames) {
  const Process shared(of_some_user("kvside", {"--group", std::to_string(kSomeGroup)}));
  ASSERT_TRUE(is_ready(shared));
  // In a mount namespace, where the scratch directory is /dev/shm.
  const auto ping = [&](gid_t group, const std::string& dir) {
    return run({"unshare", "--mount", "sh", "-ec",
                R"(chgrp "$1" "$0/kvside"; mount --bind "$0" /dev/shm; KVSIDE_DIR=$2 setpriv --groups "$1" "$3" ping)",
                scratch_ / "", std::to_string(group), dir, program("kvctl")});
  };
  constexpr gid_t kVideo = 44;
  EXPECT_EQ(ping(kSomeGroup, "").status, 0);
  EXPECT_TRUE(fails(ping(kVideo, ""), 3, "belongs to user 61001"));
  EXPECT_EQ(ping(kVideo, "/dev/shm/kvside").status, 0);
}

TEST_F(ForeignSidecar, ItCannotTakeThePlaceOfOursUnderALiveClient) {
  Process ours(kvsided("cache"));
  const Client client(scratch_ / "cache");
  ours.stop(SIGKILL);
  std::filesystem::remove_all(scratch_ / "cache");
  const Process planted(of_some_user("cache"));
  ASSERT_TRUE(is_ready(planted));
  EXPECT_EQ(client.put({"secret"}, {"prompt"}), KVS_DENIED);
  EXPECT_TRUE(contains(kvs_last_error(), "belongs to user 61001"));
}

}  // namespace
}  // namespace kvside::test
