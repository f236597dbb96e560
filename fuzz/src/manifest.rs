//! A manifest that is read is written back as itself, and a token is refused without a panic.

#![no_main]

use caseledger_shared::identity::{Grant, UncheckedManifest};

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = Grant::issuer(text);
    if let Ok(manifest) = UncheckedManifest::parse(text) {
        let written = manifest.to_canonical();
        assert_eq!(UncheckedManifest::parse(written.as_str()).unwrap().to_canonical(), written);
        _ = manifest.verify();
    }
});
