# A sidecar and a client on one host. They share a volume in memory, and nothing else.
name: kvside

services:
  kvside:
    image: kvside
    # The volume loses the cache once no container has it mounted, so a crash must not end this one.
    command: [--supervise, --size=80%, --group=7070]
    environment:
      KVSIDE_DIR: /kvside/cache
    volumes: [kvside:/kvside]
    # The arena takes 80% of this. It counts against the container that first touches it, which is this one.
    mem_limit: 1536m
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: unless-stopped
    # Without this, podman kills the container at once.
    stop_grace_period: 90s
    healthcheck:
      test: [CMD, kvctl, ping]
      interval: 10s
      timeout: 10s
      start_period: 5m

  # Put your engine here. It needs the variable, the volume and the group.
  client:
    image: kvside
    entrypoint: [sh, -c, echo hello | kvctl put greeting - && kvctl get greeting]
    user: "1000:1000"
    group_add: ["7070"]
    environment:
      KVSIDE_DIR: /kvside/cache
    volumes: [kvside:/kvside]
    depends_on:
      kvside: {condition: service_healthy}

volumes:
  # It keeps the cache for as long as one container has it mounted. It holds up to half of the host's memory: for more,
  # add an option such as size=90%.
  kvside:
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=1777}
