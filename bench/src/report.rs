//! The rows, as a table, as JSON and as a chart.

use std::fmt::Write;

use serde_json::json;

pub struct Report {
    is_json: bool,
    /// The rows that have a peer: name, ratio and the peer's name.
    contested: Vec<(String, f64, String)>,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn rounded(value: f64) -> f64 {
    let scale = 10_f64.powi(2 - value.abs().max(1e-9).log10().floor() as i32);
    if value >= 1000.0 { value.round() } else { (value * scale).round() / scale }
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, contested: Vec::new() }
    }

    pub fn own(&mut self, row: &str, ours: f64, unit: &str) {
        self.beside(row, ours, unit, &[]);
    }

    /// More is better for a rate, and less for anything else.
    pub fn beside(&mut self, row: &str, ours: f64, unit: &str, peers: &[(&str, f64)]) {
        let ratio = |theirs: f64| if unit.ends_with("/s") { ours / theirs } else { theirs / ours };
        let best = peers.iter().min_by(|a, b| ratio(a.1).total_cmp(&ratio(b.1)));
        self.contested.extend(best.map(|(name, theirs)| (row.into(), ratio(*theirs), name.to_string())));
        if self.is_json {
            let all: serde_json::Map<_, _> =
                peers.iter().map(|(name, value)| (name.to_string(), rounded(*value).into())).collect();
            let (name, theirs, ratio) =
                (best.map(|best| best.0), best.map(|best| rounded(best.1)), best.map(|best| rounded(ratio(best.1))));
            println!(
                "{}",
                json!({"row": row, "ours": rounded(ours), "best_peer": theirs, "best_peer_name": name, "unit": unit, "ratio": ratio, "peers": all})
            );
        } else {
            let ratio = best.map(|best| format!("{:>6.2}x", ratio(best.1))).unwrap_or_default();
            let all: String = peers.iter().map(|(name, value)| format!("  {name} {}", rounded(*value))).collect();
            println!("{}", format!("{row:<44}{:>10} {unit:<10}{ratio}{all}", rounded(ours)).trim_end());
        }
    }

    /// One bar a row: how many times the best peer's figure ours is.
    pub fn chart(&self) -> String {
        let (height, widest) =
            (70 + 30 * self.contested.len(), self.contested.iter().map(|row| row.1).fold(2.0, f64::max));
        let x = |ratio: f64| 150.0 + 400.0 * ratio / widest;
        let mut svg = format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="14">
<rect width="720" height="{height}" fill="#fff"/>
<text x="12" y="24" font-weight="bold">caseledger beside the best other log in the same run (further right is better)</text>
"##
        );
        for ((row, ratio, peer), y) in self.contested.iter().zip((42..).step_by(30)) {
            let (end, colour, text) = (x(*ratio), if *ratio >= 1.0 { "#2563a8" } else { "#b45309" }, y + 15);
            _ = writeln!(
                svg,
                r#"<text x="140" y="{text}" text-anchor="end">{row}</text><rect x="150" y="{y}" width="{:.0}" height="20" fill="{colour}"/><text x="{:.0}" y="{text}">{ratio:.2}x {peer}</text>"#,
                end - 150.0,
                end.max(x(2.0)) + 8.0
            );
        }
        for mark in [1.0, 2.0] {
            _ = writeln!(
                svg,
                r##"<path d="M{0:.0} 36V{1}" stroke="#444" stroke-dasharray="3"/><text x="{0:.0}" y="{2}" text-anchor="middle">{mark}x</text>"##,
                x(mark),
                height - 28,
                height - 12
            );
        }
        svg + "</svg>\n"
    }
}
