-- Makes each member send a batch.
CREATE FUNCTION tower_lock_notify_members() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM tower_lock_notify_process(process, '') FROM tower_lock_members;
END $$;

-- The grace period lasts while a member that has not resynced may hold a key.
CREATE FUNCTION tower_lock_update_grace_period(INOUT header tower_lock_header)
LANGUAGE plpgsql AS $$
DECLARE
  grace_end CONSTANT bigint := (
    SELECT coalesce(header.epoch_started_at + max(m.lease_duration), 0) FROM tower_lock_members m
    WHERE NOT EXISTS (SELECT FROM tower_lock_leases l
      WHERE l.process = m.process AND l.epoch = header.epoch AND l.is_resynced));
BEGIN
  IF grace_end < header.grace_until AND header.clock < header.grace_until THEN
    PERFORM tower_lock_notify_members();
  END IF;
  header.grace_until := grace_end;
  header.sweep_at := least(header.sweep_at, grace_end);
END $$;

-- Call this after changing tower_lock_members. Each member then receives the list again.
CREATE FUNCTION tower_lock_publish_members(INOUT header tower_lock_header) LANGUAGE plpgsql AS $$
BEGIN
  header.member_version := greatest(header.member_version + 1, header.last_token);
  PERFORM tower_lock_notify_members();
END $$;

-- Returns a line of the reply for each member.
CREATE FUNCTION tower_lock_format_members() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT string_agg(concat_ws(' ', E'\nmember', process, lease_duration), '')
    FROM tower_lock_members WHERE process <> 0);
END $$;

-- Makes `caller` a member. `is_known` is whether every live process has received a list with it.
CREATE FUNCTION tower_lock_add_member(
  INOUT header tower_lock_header, caller bigint, caller_lease bigint, caller_name bytea,
  OUT is_known boolean
) LANGUAGE plpgsql AS $$
DECLARE
  member tower_lock_members;
BEGIN
  SELECT * INTO member FROM tower_lock_members WHERE process = caller;
  IF NOT FOUND THEN
    header := tower_lock_publish_members(header);
    INSERT INTO tower_lock_members VALUES (caller, caller_lease, header.member_version, caller_name)
    RETURNING * INTO member;
  ELSIF member.instance_name <> caller_name THEN
    UPDATE tower_lock_members SET instance_name = caller_name WHERE process = caller;
  END IF;
  is_known := NOT EXISTS (SELECT FROM tower_lock_leases
    WHERE process <> caller AND deadline > header.clock AND member_version < member.joined_version);
END $$;

-- Adds the pairs of process and lease duration that a member of the last epoch remembers, if
-- the table may lack any. Then updates the grace period.
CREATE FUNCTION tower_lock_merge_members(INOUT header tower_lock_header, known_members bigint[])
LANGUAGE plpgsql AS $$
BEGIN
  IF known_members <> '{}' AND NOT header.has_all_members THEN
    DELETE FROM tower_lock_members WHERE process = 0;
    INSERT INTO tower_lock_members
    SELECT known_members[i][1], known_members[i][2], header.member_version, ''
    FROM generate_subscripts(known_members, 1) i
    WHERE header.epoch_started_at + known_members[i][2] > header.clock
    ON CONFLICT DO NOTHING;
    IF FOUND THEN header := tower_lock_publish_members(header); END IF;
  END IF;
  header := tower_lock_update_grace_period(header);
END $$;

-- Starts an epoch, because the unlogged tables may have lost data. `min_clock` is the least that
-- the caller expects of the clock.
CREATE FUNCTION tower_lock_begin_epoch(
  INOUT header tower_lock_header, caller_lease bigint, known_epoch bigint, min_clock bigint
) LANGUAGE plpgsql AS $$
DECLARE
  saved tower_lock_checkpoint;
  current_timeline text := '';
  was_promoted boolean := false;
  clock_lag bigint;
BEGIN
  SELECT * INTO saved FROM tower_lock_checkpoint;
  BEGIN
    current_timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    was_promoted := coalesce(current_timeline <> saved.timeline,
      current_timeline <> '00000001' AND pg_last_wal_replay_lsn() IS NOT NULL);
  EXCEPTION WHEN feature_not_supported OR object_not_in_prerequisite_state OR insufficient_privilege
  THEN
    -- Some hosted servers hide their WAL. Their standbys share the primary's storage.
  END;
  -- A standby may lack the newest members, and so may a restored copy, which has a header.
  IF was_promoted OR header.epoch <> 0 THEN
    INSERT INTO tower_lock_members
    SELECT 0, greatest(caller_lease, max(lease_duration)), 0, '' FROM tower_lock_members
    ON CONFLICT DO NOTHING;
  END IF;
  header.has_all_members :=
    saved.id IS NOT NULL AND NOT EXISTS (SELECT FROM tower_lock_members WHERE process = 0);

  -- Tokens follow the clock.
  clock_lag := greatest(0, min_clock - header.clock,
    CASE WHEN header.epoch = 0 THEN saved.token_ceiling - header.clock END);
  header.clock := header.clock + clock_lag;
  header.clock_offset := header.clock_offset + clock_lag;
  header.last_token := greatest(header.last_token, header.clock);
  header.epoch := greatest(header.clock, header.epoch + 1, known_epoch + 1);
  header.epoch_started_at := header.clock;
  INSERT INTO tower_lock_checkpoint VALUES (true, header.last_token, current_timeline)
  ON CONFLICT (id) DO UPDATE SET timeline = excluded.timeline;
  header := tower_lock_update_grace_period(tower_lock_publish_members(header));
END $$;

