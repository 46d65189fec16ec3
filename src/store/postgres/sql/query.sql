-- Returns a line "PROCESS HOLDER_COUNT HELD_FOR WAITING_FOR INSTANCE_NAME" for each claim on one
-- key, and optionally revokes the holders. WAITING_FOR is -1 for a process that is not waiting, and
-- the name is in hexadecimal. This follows a batch, so it uses the clock that the batch has checked.
--
-- A revoked claim keeps its permits until its process releases them or its lease expires, so the
-- holder always learns of the loss before the key is granted again.
CREATE FUNCTION tower_lock_query_claims(target_key uuid, should_revoke boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  header tower_lock_header := tower_lock_load_header();
  loaded record := tower_lock_load_claims(header, target_key, NULL);
  claim tower_lock_claims;
  lines text := '';
BEGIN
  header := tower_lock_store_header(loaded.header);
  FOREACH claim IN ARRAY loaded.claims LOOP
    lines := lines || concat_ws(' ', claim.process, claim.held_count + claim.granted_count,
      greatest(0, header.clock - claim.token),
      CASE WHEN claim.granted_count < claim.requested_count
        THEN header.clock - claim.enqueued_at ELSE -1 END,
      (SELECT encode(instance_name, 'hex') FROM tower_lock_members WHERE process = claim.process)
    ) || E'\n';
    IF should_revoke AND claim.held_count + claim.granted_count > 0 AND NOT claim.is_revoked THEN
      UPDATE tower_lock_claims SET is_revoked = true, is_uncontended = false
      WHERE key = target_key AND process = claim.process;
      UPDATE tower_lock_leases SET pending_revocations = pending_revocations || target_key
      WHERE process = claim.process;
      PERFORM tower_lock_notify_process(claim.process, '');
    END IF;
  END LOOP;
  RETURN lines;
END $$;

-- The functions that a client calls depend on none of its settings. The tables are often almost
-- empty when they are analyzed, so the planner is left only index scans, which also mark dead rows.
DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY ARRAY['sync_batch', 'query_claims'] LOOP
    EXECUTE format('ALTER FUNCTION %I SET search_path = pg_catalog, %I, pg_temp
      SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
      SET enable_bitmapscan = off SET jit = off',
      'tower_lock_' || name, current_schema);
  END LOOP;
END $$;
