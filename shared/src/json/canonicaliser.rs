//! RFC 8785, in one pass from text to text. What is canonical already is not copied.
//!
//! It is written out here because going through a tree of values costs ten times the hash that follows. A property
//! test holds it equal to `serde_json_canonicalizer`.

use std::{borrow::Cow, ops::Range};

use smallvec::SmallVec;

use super::{
    Canonical,
    value::{Json, Object, compare_names, find_special, push_escaped},
};
use crate::refusal::{Reason, Refusal, Result, quote};

/// How deep an activity may nest. Protobuf readers give up on a `Struct` a little deeper than this.
pub const NESTING_MAX: usize = 30;

/// Beyond this a double no longer holds every integer, so RFC 8785 could change a number silently.
const EXACT_MAX: f64 = 9_007_199_254_740_991.0;

/// Text that is canonical but for the order of its outermost members, and where those lie. So they can be read, and
/// added to, before the text is put together once.
pub struct Canonicaliser<'a> {
    text: Cow<'a, str>,
    /// In canonical order.
    members: Members,
}

type Members = SmallVec<[Member; 24]>;

impl<'a> Canonicaliser<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        Self::parse_up_to(text, EXACT_MAX, 0)
    }

    /// For an object that holds an activity as one of its members, and so may nest one level deeper.
    pub fn parse_envelope(text: &'a str) -> Result<Self> {
        Self::parse_up_to(text, EXACT_MAX, 1)
    }

    pub(super) fn parse_up_to(text: &'a str, number_max: f64, outer_levels: usize) -> Result<Self> {
        let at = text.len() - text.strip_prefix('\u{feff}').unwrap_or(text).len();
        let mut pass = Pass {
            text,
            at,
            copied: at,
            out: String::new(),
            is_changed: at > 0,
            members: Members::new(),
            number_max,
            depth_max: NESTING_MAX + outer_levels,
        };
        pass.document().map_err(|fault| fault.located_in(text))?;
        let text = if pass.is_changed {
            pass.flush();
            Cow::Owned(pass.out)
        } else {
            Cow::Borrowed(text)
        };
        Ok(Self { text, members: pass.members })
    }

    pub fn object(&self) -> Option<Object<'_>> {
        let member =
            |member: &Member| (member.name(&self.text), Json(&self.text[member.name_end + 2..member.span.end]));
        self.text.starts_with('{').then(|| {
            // A node may fill in four more.
            let mut members = Vec::with_capacity(self.members.len() + 4);
            members.extend(self.members.iter().map(member));
            Object(members)
        })
    }

    /// The length of the canonical text.
    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    /// Whether the text came in canonical form.
    pub(super) fn is_verbatim(&self) -> bool {
        matches!(self.text, Cow::Borrowed(_)) && self.members.is_sorted_by_key(|member| member.span.start)
    }

    pub(super) fn into_canonical(self) -> Canonical {
        self.object().map_or_else(|| Canonical(self.text.to_string()), |object| object.to_canonical())
    }
}

struct Fault {
    reason: Reason,
    problem: String,
    at: usize,
    /// From the innermost value outwards.
    path: Vec<String>,
}

impl Fault {
    fn within(mut self: Box<Self>, step: impl ToString) -> Box<Self> {
        self.path.push(step.to_string());
        self
    }

    fn located_in(self, text: &str) -> Refusal {
        let before = &text[..text.floor_char_boundary(self.at)];
        let line = before.matches('\n').count() + 1;
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        let path: String = self.path.iter().rev().map(|step| format!("/{step}")).collect();
        let within = if path.is_empty() { path } else { format!(", in {}", quote(&path)) };
        Refusal { reason: self.reason, message: format!("{}, at line {line} column {column}{within}", self.problem) }
    }
}

type Step<T = ()> = Result<T, Box<Fault>>;

/// Where an object's member lies in the output.
struct Member {
    /// From the name's opening quote to the end of the value.
    span: Range<usize>,
    name_end: usize,
    /// Where the name lies in the source, between its quotes.
    source: Range<usize>,
}

impl Member {
    fn name<'a>(&self, out: &'a str) -> &'a str {
        &out[self.span.start + 1..self.name_end]
    }
}

struct Pass<'a> {
    text: &'a str,
    at: usize,
    /// The output so far is `out`, and then the text from here to `at`.
    copied: usize,
    out: String,
    is_changed: bool,
    /// The members of every object that is still open.
    members: Members,
    number_max: f64,
    depth_max: usize,
}

impl Pass<'_> {
    fn document(&mut self) -> Step {
        self.value(0)?;
        match self.peek() {
            None => Ok(()),
            Some(_) => Err(self.fault("text follows the end of the JSON value")),
        }
    }

    #[cold]
    fn fault(&self, problem: impl Into<String>) -> Box<Fault> {
        Box::new(Fault { reason: Reason::BadJson, problem: problem.into(), at: self.at, path: Vec::new() })
    }

    #[cold]
    fn expected(&self, what: &str) -> Box<Fault> {
        match self.text.get(self.at..).and_then(|rest| rest.chars().next()) {
            Some(found) => self.fault(format!("expected {what} but found {found:?}")),
            None => self.fault(format!("expected {what} but the JSON ends")),
        }
    }

    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    /// The length of the output so far.
    fn written(&self) -> usize {
        self.out.len() + self.at - self.copied
    }

    fn flush(&mut self) {
        if self.out.is_empty() {
            // Sorting an object's members takes room for them twice.
            self.out.reserve(2 * self.text.len());
        }
        self.out.push_str(&self.text[self.copied..self.at]);
        self.copied = self.at;
    }

    /// Leaves the next `bytes` of the text out of the output.
    fn drop_next(&mut self, bytes: usize) {
        self.flush();
        self.at += bytes;
        (self.copied, self.is_changed) = (self.at, true);
    }

    /// Skips white space, and returns the byte after it.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        if self.byte().is_some_and(|byte| byte <= b' ') {
            self.skip_space();
        }
        self.byte()
    }

    fn skip_space(&mut self) {
        let rest = self.text.as_bytes()[self.at..].iter();
        self.drop_next(rest.take_while(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t')).count());
    }

    /// Passes `token` on to the output if it comes next.
    #[inline(always)]
    fn take(&mut self, token: u8) -> bool {
        let found = self.peek() == Some(token);
        if found {
            self.at += 1;
        }
        found
    }

    #[inline(always)]
    fn value(&mut self, depth: usize) -> Step {
        match self.peek() {
            Some(b'"') => self.string(),
            Some(b'{' | b'[') if depth == self.depth_max => Err(self.too_deep()),
            Some(b'{') => self.object(depth + 1),
            Some(b'[') => self.array(depth + 1),
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => self.word(),
        }
    }

    #[cold]
    fn too_deep(&self) -> Box<Fault> {
        let mut fault = self.fault(format!("the JSON nests deeper than the limit of {NESTING_MAX} levels"));
        fault.reason = Reason::TooDeep;
        fault
    }

    fn word(&mut self) -> Step {
        let word = ["true", "false", "null"].into_iter().find(|word| self.text[self.at..].starts_with(word));
        self.at += word.ok_or_else(|| self.expected("a value"))?.len();
        Ok(())
    }

    fn array(&mut self, depth: usize) -> Step {
        self.take(b'[');
        if self.take(b']') {
            return Ok(());
        }
        for index in 0usize.. {
            self.value(depth).map_err(|fault| fault.within(index))?;
            if !self.take(b',') {
                break;
            }
        }
        if self.take(b']') { Ok(()) } else { Err(self.expected("',' or ']'")) }
    }

    fn object(&mut self, depth: usize) -> Step {
        self.take(b'{');
        if self.take(b'}') {
            return Ok(());
        }
        let first = self.members.len();
        loop {
            if self.peek() != Some(b'"') {
                return Err(self.expected("a member name in double quotes"));
            }
            let (start, source) = (self.written(), self.at);
            self.string()?;
            let (name_end, name) = (self.written() - 1, source + 1..self.at - 1);
            if !self.take(b':') {
                return Err(self.expected("':'"));
            }
            self.value(depth).map_err(|fault| fault.within(&self.text[name.clone()]))?;
            self.members.push(Member { span: start..self.written(), name_end, source: name });
            if !self.take(b',') {
                break;
            }
        }
        let name = |member: &Member| &self.text[member.source.clone()];
        if !self.members[first..].is_sorted_by(|a, b| compare_names(name(a), name(b)).is_lt()) {
            self.sort_members(first, depth)?;
        }
        if depth > 1 {
            self.members.truncate(first);
        }
        if self.take(b'}') { Ok(()) } else { Err(self.expected("',' or '}'")) }
    }

    fn sort_members(&mut self, first: usize, depth: usize) -> Step {
        self.flush();
        let (members, out) = (&mut self.members[first..], &mut self.out);
        let unsorted = members[0].span.start..out.len();
        let order = |a: &Member, b: &Member| compare_names(a.name(out), b.name(out));
        members.sort_unstable_by(order);
        if let Some([a, b]) = members.array_windows().find(|[a, b]| order(a, b).is_eq()) {
            let problem = format!("the member name {} is repeated", quote(a.name(out)));
            self.at = a.source.start.max(b.source.start) - 1;
            return Err(self.fault(problem));
        }
        if depth > 1 && !members.is_sorted_by_key(|member| member.span.start) {
            for member in members {
                out.extend_from_within(member.span.clone());
                out.push(',');
            }
            out.pop();
            out.drain(unsorted);
            self.is_changed = true;
        }
        Ok(())
    }

    #[inline(always)]
    fn string(&mut self) -> Step {
        self.at = find_special(self.text.as_bytes(), self.at + 1);
        if self.byte() != Some(b'"') {
            self.escapes()?;
        }
        self.at += 1;
        Ok(())
    }

    /// Goes on to a string's closing quote.
    fn escapes(&mut self) -> Step {
        loop {
            match self.byte() {
                Some(b'"') => return Ok(()),
                Some(b'\\') => match self.text.as_bytes().get(self.at + 1) {
                    Some(b'"' | b'\\' | b'b' | b'f' | b'n' | b'r' | b't') => self.at += 2,
                    Some(b'/') => self.drop_next(1),
                    _ => self.respell_escape()?,
                },
                Some(_) => return Err(self.fault("a control character in a string must be escaped")),
                None => return Err(self.expected("a closing '\"'")),
            }
            self.at = find_special(self.text.as_bytes(), self.at);
        }
    }

    fn respell_escape(&mut self) -> Step {
        let first = self.code_unit(self.at).ok_or_else(|| self.fault("this is not a JSON escape"))?;
        let units = [Some(first), self.code_unit(self.at + 6)];
        let Some(Ok(character)) = char::decode_utf16(units.into_iter().flatten()).next() else {
            return Err(self.fault(format!("\\u{first:04x} is a lone surrogate, which is not text")));
        };
        self.drop_next(6 * character.len_utf16());
        push_escaped(&mut self.out, character);
        Ok(())
    }

    fn code_unit(&self, at: usize) -> Option<u16> {
        let digits = self.text.get(at..at + 6)?.strip_prefix("\\u")?;
        digits.chars().try_fold(0, |unit, digit| Some(unit << 4 | digit.to_digit(16)? as u16))
    }

    fn digits(&mut self) -> Step {
        let start = self.at;
        while self.byte().is_some_and(|byte| byte.is_ascii_digit()) {
            self.at += 1;
        }
        if self.at > start { Ok(()) } else { Err(self.expected("a digit")) }
    }

    fn skip(&mut self, any_of: &[u8]) -> bool {
        let found = self.byte().is_some_and(|byte| any_of.contains(&byte));
        self.at += usize::from(found);
        found
    }

    fn number(&mut self) -> Step {
        let start = self.at;
        self.skip(b"-");
        if !self.skip(b"0") {
            self.digits()?;
        }
        let integer_end = self.at;
        if self.skip(b".") {
            self.digits()?;
        }
        if self.skip(b"eE") {
            self.skip(b"+-");
            self.digits()?;
        }
        let spelling = &self.text[start..self.at];
        // Up to 15 digits survive a double, so these are its shortest spelling, unless they end in zero or are tiny.
        let is_shortest = match &self.text[integer_end..self.at] {
            "" => spelling != "-0",
            fraction => {
                fraction[1..].bytes().all(|byte| byte.is_ascii_digit())
                    && fraction.starts_with('.')
                    && !fraction.ends_with('0')
                    && !fraction.starts_with(".000000")
            }
        };
        if is_shortest && spelling.len() <= 15 {
            return Ok(());
        }
        self.at = start;
        let Some(number) = spelling.parse::<f64>().ok().filter(|number| number.abs() <= self.number_max) else {
            let problem =
                format!("the number {} is beyond the limit of 2^53 - 1; send it as a string", quote(spelling));
            return Err(self.fault(problem));
        };
        self.drop_next(spelling.len());
        self.out.push_str(ryu_js::Buffer::new().format_finite(number));
        Ok(())
    }
}
