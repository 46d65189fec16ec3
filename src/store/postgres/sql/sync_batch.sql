-- Records one process's batch of claim updates, extends its lease, and grants permits.
--
-- The known_ arguments are from the caller's last reply. It expects the clock to be from min_clock
-- to max_clock, which are 0 in a new process. `status` is a MemberStatus. Returns lines of text:
--
--   KIND EPOCH LAST_TOKEN CLOCK MEMBER_VERSION GRACE_REMAINING IS_SWEEPING RECORDED_COUNT
--   run KEY_COUNT OUTCOME    the outcome of the next KEY_COUNT keys
--   key INDEX OUTCOME        replaces the outcome of one key, counted from 0
--   revocation KEY           a key that was force-released, for which the caller owes an update
--   member PROCESS LEASE     each member, unless MEMBER_VERSION is known_version
--
-- KIND is "applied", "new_epoch", "joining" or "expired". OUTCOME is "recorded", "revoked",
-- "waiting RETRY_IN" or "granted ID PERMIT_COUNT TOKEN REUSE_WINDOW".
CREATE FUNCTION tower_lock_sync_batch(
  caller bigint, caller_lease bigint, caller_name bytea, status text,
  batch_sequence bigint, batch_session bigint, acknowledged bigint,
  known_epoch bigint, known_token bigint, min_clock bigint, max_clock bigint,
  known_version bigint, known_members bigint[],
  keys uuid[], runs tower_lock_claim_run[], wait_durations bigint[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  -- A new member must be on disk before its first grant, but no batch may wait for a standby.
  commit_mode CONSTANT text := set_config('synchronous_commit', 'local', true);
  header tower_lock_header := tower_lock_load_header();
  server_time CONSTANT bigint := date_part('epoch', clock_timestamp()) * 1e6;
  now bigint := server_time + header.clock_offset;
  lease tower_lock_leases;
  -- NULL if the updates are to be applied.
  kind text;
  result record;
  details text;
BEGIN
  SELECT * INTO lease FROM tower_lock_leases WHERE process = caller;
  IF NOT FOUND THEN
    lease := ROW(caller, 0, 0, 0, 0, 0, 0, false, '{}'::uuid[]);
  ELSIF batch_sequence <= lease.sequence THEN
    RAISE 'batch % is not newer than batch %', batch_sequence, lease.sequence;
  END IF;

  -- A process gets no grant until the others can report it after a failover. That also lets them
  -- read the clock first, since a new process cannot detect a step.
  IF status = 'Joining' AND header.epoch <> 0 AND known_epoch IN (0, header.epoch) THEN
    result := tower_lock_add_member(header, caller, caller_lease, caller_name);
    header := result.header;
    IF NOT result.is_known AND known_members = '{}' THEN
      header := tower_lock_store_header(header);
      RETURN concat_ws(' ', 'joining', header.epoch, header.last_token, min_clock,
        header.member_version, '0 0 0', tower_lock_format_members());
    END IF;
  END IF;

  -- The offset cancels each step of the server's clock. A step back would extend every lease, and a
  -- step forward would expire it here before it expires in its process.
  IF now > max_clock AND max_clock > 0 AND header.clock > 0 THEN now := min_clock; END IF;
  header.clock := greatest(header.clock, now);
  header.clock_offset := header.clock - server_time;
  header.last_token := greatest(header.clock, header.last_token + 1, known_token + 1);

  -- PL/pgSQL compiles each expression that it reaches again in every transaction. So one condition
  -- skips the checks below for a batch that continues a live session.
  IF status <> 'Unchanged' OR known_epoch <> header.epoch OR lease.epoch <> header.epoch
    OR lease.session <> batch_session OR lease.sequence < acknowledged OR lease.deadline <= header.clock
  THEN
    -- The store lacks its header, or an epoch or a batch that it has acknowledged.
    IF header.epoch = 0 OR known_epoch > header.epoch OR known_epoch = header.epoch
      AND (lease.epoch = header.epoch OR acknowledged >= batch_session)
      AND lease.sequence BETWEEN 1 AND acknowledged - 1
    THEN
      header :=
        tower_lock_begin_epoch(header, caller_lease, known_epoch, greatest(known_token, min_clock));
    END IF;

    IF known_epoch NOT IN (0, header.epoch) THEN
      kind := 'new_epoch';
      -- A process that never reports may have had any token up to the lost clock.
      header.last_token := greatest(header.last_token, max_clock);
      IF status <> 'Leaving' AND NOT EXISTS (SELECT FROM tower_lock_members WHERE process = caller) THEN
        -- If the list lacks a process that has a lease, it may lack others.
        header.has_all_members := header.has_all_members AND status LIKE 'Join%';
        result := tower_lock_add_member(header, caller, caller_lease, caller_name);
        header := tower_lock_update_grace_period(result.header);
      END IF;
    ELSIF status = 'Leaving' THEN
      kind := 'applied';
      header := tower_lock_merge_members(header, known_members);
      DELETE FROM tower_lock_leases WHERE process = caller;
      DELETE FROM tower_lock_members WHERE process = caller;
      IF FOUND THEN header := tower_lock_update_grace_period(tower_lock_publish_members(header)); END IF;
    ELSIF lease.session <> batch_session AND acknowledged >= batch_session
      OR lease.session = batch_session AND lease.deadline <= header.clock
    THEN
      kind := 'expired';
    ELSE
      IF lease.sequence = 0 THEN
        header := (tower_lock_add_member(header, caller, caller_lease, caller_name)).header;
        INSERT INTO tower_lock_leases SELECT (lease).*;
      END IF;
      IF lease.epoch <> header.epoch OR NOT lease.is_resynced THEN
        lease.is_resynced := status NOT IN ('Unchanged', 'Resyncing');
        -- Every key that it still holds is in the current session.
        IF lease.is_resynced THEN lease.old_deadline := 0; END IF;
      END IF;
      IF lease.session <> batch_session THEN
        lease.old_deadline := lease.deadline;
        lease.pending_revocations := '{}';
      END IF;
      UPDATE tower_lock_leases SET session = batch_session, old_deadline = lease.old_deadline,
        epoch = header.epoch, is_resynced = lease.is_resynced,
        pending_revocations = lease.pending_revocations
      WHERE process = caller;
    END IF;
  END IF;

  IF kind IS NULL THEN
    UPDATE tower_lock_leases
    SET sequence = batch_sequence, deadline = header.clock + caller_lease, member_version = known_version
    WHERE process = caller RETURNING * INTO lease;
    IF known_members <> '{}' OR header.clock < header.grace_until THEN
      header := tower_lock_merge_members(header, known_members);
    END IF;
    result := tower_lock_apply_updates(header, lease, keys, runs, wait_durations);
    header := result.header;
    details := result.recorded_count || result.lines;
    IF acknowledged < batch_session OR header.clock >= header.sweep_at THEN
      header := tower_lock_sweep_page(header);
    END IF;
  END IF;
  header := tower_lock_store_header(header);
  RETURN concat_ws(' ', coalesce(kind, 'applied'), header.epoch, header.last_token, header.clock,
    header.member_version, greatest(0, header.grace_until - header.clock),
    (header.sweep_at <= header.clock + 2000)::integer, coalesce(details, '0'),
    CASE WHEN known_version <> header.member_version THEN tower_lock_format_members() END);
END $$;

