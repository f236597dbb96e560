//! A line of an export that is read is written back as itself.

#![no_main]

use caseledger_shared::verify::Line;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(line) = Line::parse(text) {
        let written = line.to_json();
        assert_eq!(Line::parse(&written).unwrap().to_json(), written);
    }
});
