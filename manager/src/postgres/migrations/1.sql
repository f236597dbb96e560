-- The log's batches, as docs/storage.md describes them. A batch's place follows from the one before, so the key
-- settles every race between managers.
CREATE TABLE caseledger_batches (
    place  bigint PRIMARY KEY,
    header bytea NOT NULL,
    bytes  bytea NOT NULL
);

-- Compressing would cost more than writing.
ALTER TABLE caseledger_batches ALTER COLUMN bytes SET STORAGE EXTERNAL;
