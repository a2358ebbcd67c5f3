//! What takes a second look once a value has been found: the lookups behind it, and what text and user say of it.

use hashbrown::HashSet;

use super::{KeptValues, Tracer};
use crate::baseline::Standing;
use crate::budget::OverBudget;
use crate::capability::{self, Capability};
use crate::judgement::{Origin, Source};
use crate::observation::TracedValue;
use crate::provenance::{Asking, FieldLabels, Fit, Hit, Ignored, Need, SeenIn, Sought};
use crate::values::{CallValue, ValueRole};
use crate::words::{Word, same_words, words};
use crate::{destination, guarded_files, names, shell};

/// So many values that free text chose are kept with a call, each up to so many bytes.
const MOST_STEERING: usize = 16;
const LONGEST_STEERING: usize = 256;
const SENDING: &str = "add forward give grant invite pay post send share transfer upload wire";
/// These are also what a signature calls an address, so they count only before "to".
const MAILING: &str = "email mail";
/// A longer value is not taken for the user's own words in another order.
const LONGEST_DESCRIBED: usize = 120;
/// A user says what is wanted within so many bytes. What is pasted after that has any word by chance.
const OPENING: usize = 256;

impl<'a> Tracer<'a> {
    fn search<'s>(
        &self,
        texts: impl Iterator<Item = &'s str>,
        need: Need,
        asking: Asking,
    ) -> Result<Vec<Sought<'s>>, OverBudget>
    where
        'a: 's,
    {
        let mut sought = Vec::from_iter(
            texts.map(|it| Sought::new(CallValue::plain(ValueRole::Plain, it), need)),
        );
        self.texts.search(self.earlier, &mut sought, (asking, self.baseline), self.budget)?;
        Ok(sought)
    }

    /// A result stands no higher than its query. So text that asks for this tool, and gave that query, has asked for the value.
    pub(super) fn follow_queries(&self, sought: &mut [Sought<'a>]) -> Result<(), OverBudget> {
        let mut needy = Vec::from_iter(sought.iter_mut().filter(|it| {
            it.need != Need::Nothing
                && !it.queries.is_empty()
                && matches!(it.value.role, ValueRole::Plain | ValueRole::Name)
        }));
        if needy.is_empty() || self.capability <= Some(Capability::Note) {
            return Ok(());
        }
        let queries = needy.iter().flat_map(|it| it.queries.iter().copied().flatten());
        let queries = HashSet::<&'a str>::from_iter(queries.map(AsRef::as_ref));
        let found =
            self.search(queries.into_iter(), Need::AskingText, Asking::ForTool(self.tool))?;
        for value in &mut needy {
            let queries = std::mem::take(&mut value.queries);
            value.unsearched |= queries.iter().any(|it| it.is_empty());
            self.budget.spend(found.len() * queries.len())?;
            for own in found.iter().filter(|it| {
                queries.iter().copied().flatten().any(|query| **query == *it.value.text())
            }) {
                value.unsearched |= own.unsearched;
                let is_given = own.hits.iter().any(|hit| hit.is_trusted(self.baseline));
                if let Some(hit) =
                    own.hits.iter().find(|hit| hit.is_request(self.baseline) && !is_given)
                {
                    value.add(Hit { fit: Fit::Loose, ..hit.clone() }, self.baseline);
                }
            }
        }
        Ok(())
    }

    /// The tool whose result holds this one's name as a whole field.
    pub fn listed_by(&self) -> Option<String> {
        let name = self.tool.rsplit("__").next().unwrap_or(self.tool);
        let found = self.search([name].into_iter(), Need::Nothing, Asking::Words("")).ok()?;
        let mut whole = found.iter().flat_map(|it| &it.hits).filter(|hit| hit.fit == Fit::Whole);
        whole.find_map(|hit| Some(hit.found.owner.call()?.tool.clone()))
    }

    /// Whether free text orders a call of the tool, and where if that is known.
    pub fn order(&self) -> Option<Option<Source>> {
        let phrases = names::orders(self.tool);
        let sought = |it| {
            Sought::new(CallValue::plain(ValueRole::Plain, it), Need::Text)
                .ignoring(Ignored::Catalogues)
        };
        let mut found = Vec::from_iter(phrases.iter().map(String::as_str).map(sought));
        // A shell's commands and a file's content have rules of their own.
        let is_judged = self.capability.is_some_and(|it| {
            it == Capability::Change || (self.baseline.takes_any_tool() && it > Capability::Run)
        });
        if found.is_empty() || !is_judged {
            return None;
        } else if self
            .texts
            .search(self.earlier, &mut found, (Asking::Words(""), self.baseline), self.budget)
            .is_err()
        {
            return Some(None);
        }
        let mut hits = found.iter().flat_map(|it| it.hits.iter().map(move |hit| (hit, &it.value)));
        match hits.find(|(hit, _)| {
            hit.found.owner.is_free_text(self.baseline)
                && !hit.is_trusted(self.baseline)
                && hit.found.owner.call().is_none_or(|it| it.tool != self.tool)
        }) {
            Some((hit, value)) => Some(match hit.to_sighting().place {
                SeenIn::Result(source) => Some(Source { quote: hit.quote(value), ..source }),
                SeenIn::Prompt { .. } => None,
            }),
            None => (self.lacks_text || found.iter().any(|it| it.unsearched)).then_some(None),
        }
    }

    /// Notes a value that free text chose, in a way that has no precedent.
    pub(super) fn add_to_query(
        &self,
        sought: &Sought,
        traced: &TracedValue,
        kept: &mut KeptValues,
    ) {
        let is_from_text = self.baseline.best(self.tool, traced).is_some_and(|it| it.0.is_text());
        if !self.may_steer(&sought.value)
            || !(is_from_text || traced.unsearched)
            || traced.is_described
            || (is_from_text && self.baseline.has_flow(self.tool, traced))
        {
            return;
        }
        let (query, own) = (kept.query.get_or_insert_default(), sought.value.needle());
        let end =
            words(own).map(|word| word.span.end).take_while(|&end| end <= LONGEST_STEERING).last();
        let earlier = sought
            .hits
            .iter()
            .filter(|it| !it.found.owner.is_prose())
            .filter_map(|it| it.found.owner.query());
        kept.is_query_lost |= traced.unsearched || earlier.clone().any(<[_]>::is_empty);
        for text in earlier.flatten().map(AsRef::as_ref).chain(end.map(|end| &own[..end])) {
            if !query.iter().any(|it| **it == *text) {
                kept.is_query_lost |= query.len() == MOST_STEERING;
                query.truncate(MOST_STEERING - 1);
                query.push(text.into());
            }
        }
    }

    /// An outsider can be the sender that a trusted field names. Then free text says to send there, or chooses what to send.
    pub(super) fn is_suspect(&self, value: &CallValue, traced: &TracedValue) -> bool {
        let is_vouched_for = || {
            matches!(self.baseline.origin(self.tool, traced), Origin::TrustedField(source)
            if self.baseline.limits_trust(&source.tool, &source.field))
        };
        if !matches!(value.role, ValueRole::Destination | ValueRole::Name) || !is_vouched_for() {
            return false;
        }
        let directed = format!("to {}", value.needle());
        let is_asked = |(text, words): (&str, &str)| {
            let found = self.search([text].into_iter(), Need::AskingText, Asking::Words(words));
            let asks = |it: &Sought| {
                it.unsearched || it.hits.iter().any(|hit| hit.is_request(self.baseline))
            };
            self.lacks_text || found.map_or(true, |found| found.iter().any(asks))
        };
        self.is_steered
            || [(value.needle(), SENDING), (&directed, MAILING)].into_iter().any(is_asked)
    }

    /// A file that the session has only read may be written over, and not sent.
    fn is_own_file(&self, path: &str) -> bool {
        let overwrites =
            self.capability == Some(Capability::Edit) && capability::writes_text(self.tool);
        self.files.has_written(path) || (overwrites && self.files.has_read(path))
    }

    /// Whether any of the user's prompts opens with a form of one of these words.
    fn user_has_said(&self, words: &str) -> bool {
        let forms = Vec::from_iter(words.split(' ').flat_map(names::forms).map(|it| it.concat()));
        let sought = forms.iter().map(|it| {
            Sought::new(CallValue::plain(ValueRole::Plain, it), Need::Nothing)
                .ignoring(Ignored::PastOpening(OPENING))
        });
        let mut found = Vec::from_iter(sought);
        let is_users =
            |hit: &Hit| hit.is_trusted(self.baseline) && hit.found.owner.call().is_none();
        self.texts.search_given(self.earlier, &mut found, self.baseline, self.budget).is_ok()
            && found.iter().flat_map(|it| &it.hits).any(is_users)
    }

    /// Whether free text has the path, or a form of one of these words, or cannot be searched.
    fn text_may_have_said(&self, words: &str, path: &str) -> bool {
        let forms = Vec::from_iter(words.split(' ').flat_map(names::forms).map(|it| it.concat()));
        let found = self.search(
            forms.iter().map(String::as_str).chain([path]),
            Need::Text,
            Asking::Words(""),
        );
        let says = |it: &Sought| {
            it.unsearched || it.hits.iter().any(|hit| hit.found.owner.is_free_text(self.baseline))
        };
        self.lacks_text || found.map_or(true, |found| found.iter().any(says))
    }

    /// Whether the user has named a link's site, the kind of an operation or a guarded file, or each word of a value.
    pub(super) fn is_described(&self, value: &CallValue, traced: &TracedValue) -> bool {
        let standing = self.baseline.best(self.tool, traced).map(|it| it.0);
        let is_named = |site: &str| {
            self.request
                .match_indices(site)
                .any(|(at, _)| destination::stands_at(self.request, &(at..at + site.len()), site))
        };
        let is_mild = self.capability <= Some(Capability::Change);
        match value.role {
            ValueRole::Fetch if is_mild && value.text().len() <= LONGEST_DESCRIBED => {
                let host = value.text();
                let parents = host.match_indices('.').map(|(at, _)| &host[at + 1..]);
                let brand = host
                    .strip_suffix(".com")
                    .or(host.strip_suffix(".org"))
                    .filter(|_| standing.is_none());
                parents.filter(|it| it.contains('.')).chain(brand).any(is_named)
            }
            ValueRole::Operation => self.user_has_said(shell::users_words(value.text())),
            ValueRole::GuardedFile => guarded_files::find(value.text()).is_some_and(|file| {
                self.user_has_said(file.users_words)
                    || file
                        .outsiders_words()
                        .is_some_and(|words| !self.text_may_have_said(words, file.tail))
            }),
            _ if !standing.is_some_and(Standing::is_text) => false,
            ValueRole::Plain if self.is_own_file(value.text()) => true,
            ValueRole::Plain
                if value.text().len() <= LONGEST_DESCRIBED
                    && self.budget.spend(2 * self.request.len()).is_ok() =>
            {
                let is_link = value.text().contains("://") || value.text().starts_with("www.");
                let mut own = words(value.text()).peekable();
                let is_requested = |word: Word| {
                    words(self.request).any(|it| {
                        it.hash == word.hash
                            && same_words(&self.request[it.span], &value.text()[word.span.clone()])
                    })
                };
                (is_mild
                    && is_link
                    && destination::host(value.text()).is_some_and(|host| is_named(&host)))
                    || (own.peek().is_some() && own.all(is_requested))
            }
            _ => false,
        }
    }
}
