//! The pages' markup. The template escapes markup, and [`plain`] spells out whatever could reorder text.

use caseledger_ledger::Health;
use caseledger_proto as pb;
use caseledger_shared::{
    chain::{ActorId, Time},
    refusal::plain,
};
use caseledger_views::{
    timeline::Summary,
    words::{answers, case_state, embargo_state, is_cut_off, progress, publicity, some_names, standing, time_left},
};
use maud::{DOCTYPE, Markup, html};

fn frame(title: &str, viewer: Option<&ActorId>, next_index: Option<i32>, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                // A browser's history is no place for the name of a case.
                title { "caseledger" }
                link rel="stylesheet" href="/page.css";
                script type="module" src="/live.js" {}
            }
            body {
                header { a href="./" { "caseledger" } @if let Some(viewer) = viewer { span.soft { (viewer) } } }
                p #offline .card.warn role="alert" hidden { "This may be out of date: the node does not answer. Trying again." }
                main data-await=[next_index] { h1 { (plain(title)) } (body) }
            }
        }
    }
}

pub fn problem(message: &str) -> Markup {
    frame("Nothing to show", None, None, html! { p { (plain(message)) } })
}

fn table(header: &[&str], rows: Markup) -> Markup {
    html! { div.scroll { table { thead { tr { @for name in header { th { (name) } } } } tbody { (rows) } } } }
}

fn index(position: &Option<pb::LedgerPosition>) -> i32 {
    position.as_ref().map_or(-1, pb::LedgerPosition::log_index)
}

fn to_the_second(time: &str) -> String {
    time.get(..19).unwrap_or(time).replace('T', " ") + " UTC"
}

pub fn cases(viewer: &ActorId, page: &pb::ListCasesResponse, health: Option<&Health>, now: Time) -> Markup {
    let rows = html! {
        @for case in &page.cases {
            tr {
                td { a href=(case.seed.as_ref().map_or("", |seed| seed.case_id.trim_start_matches("urn:uuid:"))) { (plain(&case.name)) } }
                td {
                    (case_state(case, viewer))
                    @if !case.warnings.is_empty() { " " span.tag.warn title=(plain(&case.warnings.join(" "))) { "may be out of date" } }
                }
                td { (embargo_state(case, viewer, now)) }
                td { (case.owner) }
                td { (index(&case.ledger_position)) }
            }
        }
    };
    let body = html! {
        @if page.cases.is_empty() { p.soft { "You are in no case yet." } } @else { (table(&["Name", "State", "Embargo", "Owner", "Last entry"], rows)) }
        @if !page.next_page_token.is_empty() { p { a href={ "?page=" (page.next_page_token) } { "Older cases" } } }
        @if let Some(health) = health {
            h2 { "This node" }
            p { (plain(&health.summary)) }
            @if !health.rows.is_empty() {
                (table(health.header, html! { @for row in &health.rows { tr { @for cell in row { td { (plain(cell)) } } } } }))
            }
        }
    };
    frame("Cases", Some(viewer), None, body)
}

/// With no `now`, it is shown as a thing of the past, and has no time left to count.
fn embargo(label: &str, embargo: &pb::Embargo, now: Option<Time>) -> Markup {
    html! {
        section.card {
            span.soft { (label) }
            @if let Some((now, end)) = now.zip(embargo.end_time.parse().ok()) { strong { (time_left(now, end)) } }
            span { "until " (to_the_second(&embargo.end_time)) }
            @if !embargo.terms.is_empty() { (text(&embargo.terms)) }
        }
    }
}

fn text(text: &str) -> Markup {
    html! { div.text { @for line in text.lines() { (plain(line)) "\n" } } }
}

fn participant(each: &pb::Participant, case: &pb::Case) -> Markup {
    let is_shut_out = each.revoked || !each.active && each.membership == "JOINED";
    html! {
        tr {
            td { (each.actor) @if each.vouched_for_by_operator { " " span.tag.warn { "new key, on the operator's word" } } }
            td { (each.roles.join(", ")) }
            td { span.tag.good[each.active && !each.revoked].warn[is_shut_out] { (standing(each)) } }
            @for state in progress(each) { td { (state) } }
            td { (answers(each, case)) }
        }
    }
}

fn entry(case: &pb::Case, (number, time, summary): &(i32, Time, Summary)) -> Markup {
    html! {
        li value=(number) {
            div { b { (plain(&summary.actor)) } " " (plain(&summary.did)) }
            @if !summary.text.is_empty() { (text(&summary.text)) }
            div.soft {
                (to_the_second(&time.to_string())) " "
                @match summary.knew {
                    None => span.tag { "had seen no entry" },
                    Some(_) if summary.is_split => span.tag.warn { "had seen another history" },
                    Some(knew) if knew == number - 1 => span.tag { "had seen all before" },
                    Some(knew) if knew >= *number => span.tag.warn { "claims to have seen up to " (knew) },
                    Some(knew) => span.tag.warn { "had seen up to " (knew) ", not the " (i64::from(*number) - 1 - i64::from(knew)) " after" },
                }
                @if summary.is_signed { span.tag.good { "signed by its sender" } } @else { span.tag { "the manager vouches" } }
                @if *number <= index(&case.validated_position) { span.tag.good { "validated" } }
                @else if *number <= index(&case.manager_signed_position) { span.tag { "manager-signed" } }
                @else { span.tag.warn { "not yet co-signed" } }
            }
        }
    }
}

pub fn case(viewer: &ActorId, case: &pb::Case, entries: &[(i32, Time, Summary)], now: Time) -> Markup {
    let tail = index(&case.ledger_position);
    let is_newest = entries.last().is_some_and(|(last, ..)| *last == tail);
    let (now_if_current, then) =
        if is_cut_off(case, viewer) { (None, format!(", as of entry {tail}")) } else { (Some(now), String::new()) };
    let body = html! {
        @for warning in &case.warnings { p.card.warn role="alert" { (plain(warning)) } }
        div.cards {
            @match &case.present_embargo {
                Some(present) if present.has_ended => section.card { span.soft { "Embargo, now" } strong { "ended" } },
                Some(present) => (embargo("Embargo, now", &pb::Embargo { end_time: present.end_time.clone(), ..Default::default() }, Some(now))),
                None => {},
            }
            @if let Some(in_force) = &case.embargo { (embargo(&format!("Embargo{then}"), in_force, now_if_current)) }
            @else { section.card { span.soft { "Embargo" (then) } strong { @if case.embargo_state == "EXITED" { "ended" } @else { "none" } } } }
            @for proposal in &case.proposals { (embargo(&format!("Proposed by {}{then}", proposal.proposer), proposal, now_if_current)) }
            section.card {
                span.soft { "Case" (then) }
                strong { @if case.closed { "closed" } @else { "open" } ", " (publicity(case)) }
                span { "owned by " (case.owner) }
                @if !case.awaited_validators.is_empty() { span { "The quorum waits for " (some_names(&case.awaited_validators)) "." } }
            }
        }
        h2 { "Participants" }
        (table(&["Actor", "Roles", "Standing", "Report", "Fix", "Deployed", "Embargo"], html! { @for each in &case.participants { (participant(each, case)) } }))
        h2 { "Timeline" }
        @if !is_newest { p { a href="?" { "Newest entries" } } }
        ol { @for each in entries.iter().rev() { (entry(case, each)) } }
        @if let Some((first @ 1.., ..)) = entries.first() { p { a href={ "?through=" (first - 1) } { "Older entries" } } }
    };
    frame(&case.name, Some(viewer), is_newest.then(|| tail.saturating_add(1)), body)
}
