//! The tables. Times are microseconds since the Unix epoch, and bodies are JSON.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rusqlite::Connection;

/// The schema's version is the number of these that have run. Add to the end, and never edit a released one.
const MIGRATIONS: [&str; 4] = ["
    CREATE TABLE agents (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, body TEXT NOT NULL) STRICT;
    CREATE TABLE baselines (agent INTEGER PRIMARY KEY, body TEXT NOT NULL) STRICT;
    CREATE TABLE approvals (id INTEGER PRIMARY KEY, body TEXT NOT NULL, remedies TEXT NOT NULL) STRICT;
    CREATE TABLE gaps (id INTEGER PRIMARY KEY, body TEXT NOT NULL) STRICT;

    CREATE TABLE stories (
        id INTEGER PRIMARY KEY AUTOINCREMENT, agent TEXT NOT NULL, session TEXT, outcome TEXT NOT NULL,
        rule TEXT NOT NULL, summary TEXT NOT NULL,
        first_seen INTEGER NOT NULL, last_seen INTEGER NOT NULL, count INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX stories_by_agent ON stories (agent);
    CREATE INDEX stories_by_age ON stories (last_seen);
    CREATE TABLE story_bodies (
        story INTEGER PRIMARY KEY REFERENCES stories ON DELETE CASCADE,
        timeline TEXT NOT NULL, remedies TEXT NOT NULL
    ) STRICT;
    CREATE TABLE story_marks (
        mark TEXT NOT NULL, story INTEGER NOT NULL REFERENCES stories ON DELETE CASCADE,
        PRIMARY KEY (mark, story)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX marks_by_story ON story_marks (story);

    CREATE TABLE history (
        id INTEGER PRIMARY KEY, agent TEXT NOT NULL, session TEXT NOT NULL, time INTEGER NOT NULL,
        turn INTEGER NOT NULL, calls INTEGER NOT NULL, records TEXT NOT NULL, effects BLOB NOT NULL
    ) STRICT;
    CREATE INDEX history_by_session ON history (session, agent, time, turn, calls);
    CREATE TABLE contexts (last INTEGER PRIMARY KEY, time INTEGER NOT NULL, body TEXT NOT NULL) STRICT;
    CREATE TABLE holders (holder INTEGER PRIMARY KEY, agent INTEGER NOT NULL) STRICT;
", "
    DROP TABLE holders;

    -- `total` counts the bytes of the session's prompts, or of its results, up to this row.
    CREATE TABLE sessions (
        id INTEGER PRIMARY KEY, agent TEXT NOT NULL, name TEXT NOT NULL, time INTEGER NOT NULL,
        body TEXT NOT NULL, UNIQUE (agent, name)
    ) STRICT;
    CREATE INDEX sessions_by_age ON sessions (time);
    CREATE TABLE session_texts (
        id INTEGER PRIMARY KEY, session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
        prompts INTEGER NOT NULL, total INTEGER NOT NULL, time INTEGER NOT NULL, body TEXT NOT NULL
    ) STRICT;
    CREATE INDEX texts_by_session ON session_texts (session, prompts, total);
    CREATE TABLE text_bytes (bytes INTEGER NOT NULL) STRICT;
    INSERT INTO text_bytes VALUES (0);
    CREATE TRIGGER text_added AFTER INSERT ON session_texts
        BEGIN UPDATE text_bytes SET bytes = bytes + octet_length(new.body); END;
    CREATE TRIGGER text_deleted AFTER DELETE ON session_texts
        BEGIN UPDATE text_bytes SET bytes = bytes - octet_length(old.body); END;
    INSERT INTO sessions SELECT NULL, agent, session, max(time), json_object(
        'incomplete', json('true'), 'progress', json_object('finished_turns', max(turn))
    ) FROM history GROUP BY session, agent HAVING max(turn) > 0;

    -- Which batch of the history holds a call or a result. Only operators look for results, and an
    -- index in the random order of digests would slow every write.
    CREATE TABLE calls (
        batch INTEGER NOT NULL REFERENCES history ON DELETE CASCADE, number INTEGER NOT NULL,
        PRIMARY KEY (batch, number)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX calls_by_number ON calls (number);
    CREATE TABLE results (
        batch INTEGER NOT NULL REFERENCES history ON DELETE CASCADE, call TEXT NOT NULL,
        digest TEXT NOT NULL, PRIMARY KEY (batch, call, digest)
    ) STRICT, WITHOUT ROWID;
    CREATE TEMP VIEW records AS SELECT history.id AS batch, value
        FROM history, json_each(iif(json_valid(records), records, '[]'));
    INSERT OR IGNORE INTO calls SELECT batch, value ->> '$.call[0].serial' FROM records;
    INSERT OR IGNORE INTO results
        SELECT batch, value ->> '$.result.call', value ->> '$.result.kept.receipt.manifest_digest' FROM records;
    DROP VIEW records;
", "
    -- Files outside the database hold the count too, so a start can tell that the latest writes are gone.
    CREATE TABLE writes (count INTEGER NOT NULL) STRICT;
    INSERT INTO writes VALUES (0);
    -- Large texts are stored in several rows, numbered from 0.
    ALTER TABLE session_texts ADD piece INTEGER DEFAULT 0;
", "
    ALTER TABLE stories ADD pod TEXT;
    -- From 0 for low to 3 for critical.
    ALTER TABLE stories ADD severity INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE stories ADD uid INTEGER;
    ALTER TABLE stories ADD dismissed TEXT;
    UPDATE stories SET uid = (SELECT iif(json_valid(body), CAST(body ->> 'owner' AS INTEGER), NULL) FROM agents WHERE name = agent);
    UPDATE stories SET severity = CASE
        WHEN is_led AND (is_credential OR rule IN ('no_delegation', 'self_protection')) THEN 3
        WHEN is_led OR is_credential THEN 2
        WHEN summary GLOB 'read *' THEN 0
        ELSE 1 END
    FROM (
        SELECT story, instr(timeline, '\"quotes\":[{') OR rule GLOB '*_definition' OR summary GLOB 'the re*' AS is_led,
            instr(timeline, '\"rule\":\"credential\"') AND summary NOT GLOB 'read /proc/*/environ by /usr/bin/p[sgk]*' AS is_credential
        FROM story_bodies JOIN stories ON story = id
    ) WHERE story = id;
    CREATE INDEX stories_to_review ON stories (severity) WHERE dismissed IS NULL;

    CREATE TABLE folded_calls (
        story INTEGER NOT NULL REFERENCES stories ON DELETE CASCADE, fingerprint TEXT NOT NULL, body TEXT NOT NULL,
        UNIQUE (story, fingerprint)
    ) STRICT;
    CREATE TABLE undo_points (
        agent INTEGER NOT NULL, number INTEGER NOT NULL, body TEXT NOT NULL, UNIQUE (agent, number)
    ) STRICT;
"];

pub fn version(db: &Connection) -> Result<usize> {
    Ok(db.pragma_query_value(None, "user_version", |row| row.get(0))?)
}

/// Whether every table and index is there.
pub fn is_whole(db: &Connection) -> Result<bool> {
    let names = |db: &Connection| {
        let mut query = db.prepare("SELECT name FROM sqlite_schema")?;
        query.query_map([], |row| row.get(0))?.collect::<Result<BTreeSet<String>, _>>()
    };
    let mut model = Connection::open_in_memory()?;
    migrate(&mut model)?;
    Ok(names(&model)?.is_subset(&names(db)?))
}

pub fn migrate(db: &mut Connection) -> Result<()> {
    run(db, &MIGRATIONS)
}

/// Passes a database whose version cannot be read.
pub fn refuse_newer(db: &Connection) -> Result<()> {
    version(db).map_or(Ok(()), |found| ensure_known(found, &MIGRATIONS))
}

fn ensure_known(found: usize, migrations: &[&str]) -> Result<()> {
    ensure!(
        found <= migrations.len(),
        "a newer turnguard wrote it (schema {found}, and this release knows {})\n  fix: install that release again",
        migrations.len()
    );
    Ok(())
}

fn run(db: &mut Connection, migrations: &[&str]) -> Result<()> {
    let found = version(db)?;
    ensure_known(found, migrations)?;
    for (done, migration) in migrations.iter().enumerate().skip(found) {
        let transaction = db.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", done + 1)?;
        transaction.commit()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_keeps_rows_a_failed_one_changes_nothing_and_a_downgrade_is_refused() {
        let mut db = Connection::open_in_memory().unwrap();
        migrate(&mut db).unwrap();
        db.execute("INSERT INTO gaps VALUES (1, 'kept')", []).unwrap();
        let then = |next| [&MIGRATIONS[..], &[next]].concat();

        assert!(run(&mut db, &then("DELETE FROM gaps; nonsense")).is_err());
        assert_eq!(version(&db).unwrap(), MIGRATIONS.len());
        run(&mut db, &then("ALTER TABLE gaps RENAME body TO text")).unwrap();
        let kept: String = db.query_row("SELECT text FROM gaps", [], |row| row.get(0)).unwrap();
        assert_eq!(kept, "kept");
        assert!(migrate(&mut db).unwrap_err().to_string().contains("a newer turnguard"));
    }
}
