//! Keys and manifests as files.

use std::{
    fs::{DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use caseledger_shared::{
    chain::Hex,
    identity::{Identity, Manifest, SecretKey},
};

pub const MANIFEST: &str = "manifest.json";
pub const SIGNING_KEY: &str = "signing.key";
pub const REVOCATION: &str = "revocation.json";

/// Text as an editor saved it, with or without a byte-order mark.
pub fn as_text(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    File::open(path)
        .map(as_text)
        .and_then(io::read_to_string)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces a file durably, making its folder if need be. Only their owner can read either.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path);
        private_dir(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a folder that only its owner can read, unless it is there.
pub fn private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn read_manifest(path: &Path) -> Result<Manifest> {
    Manifest::parse(&read_text(path)?).with_context(|| path.display().to_string())
}

pub fn read_revocation(path: &Path) -> Result<Manifest> {
    let manifest = read_manifest(path)?;
    anyhow::ensure!(
        manifest.is_revocation(),
        "{} is a manifest, not a revocation from `caseledger identity revoke`",
        path.display()
    );
    Ok(manifest)
}

pub fn write_manifest(path: &Path, manifest: &Manifest) -> Result<()> {
    let text = serde_json::to_string_pretty(&**manifest)? + "\n";
    write_private(path, text.as_bytes())
}

pub fn read_key(path: &Path) -> Result<SecretKey> {
    // The parser's own error would quote the key.
    let seed = read_text(path)?.trim().parse::<Hex<32>>();
    Ok(SecretKey::from_seed(seed.map_err(|_| anyhow!("{} is not a key: 64 hex digits", path.display()))?.0))
}

pub fn write_key(path: &Path, key: &SecretKey) -> Result<()> {
    write_private(path, format!("{}\n", key.seed()).as_bytes())
}

pub fn read_identity(folder: &Path) -> Result<Identity> {
    let identity = || {
        Ok::<_, anyhow::Error>(Identity::new(
            read_manifest(&folder.join(MANIFEST))?,
            read_key(&folder.join(SIGNING_KEY))?,
        )?)
    };
    identity().with_context(|| format!("{} is not an identity from `caseledger identity new`", folder.display()))
}

/// A crash between the two files leaves a pair that no node takes, and that writing again repairs.
pub fn write_identity(folder: &Path, identity: &Identity) -> Result<()> {
    write_key(&folder.join(SIGNING_KEY), identity.key())?;
    write_manifest(&folder.join(MANIFEST), identity.manifest())
}
