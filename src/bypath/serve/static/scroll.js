// The log follows new text until the reader scrolls up. A change in its size, as when Settings opens, is no scroll.
"use strict";

const NEAR_END_PIXELS = 8;
let isFollowing = true, lastScrollTop = 0;

function follow() {
  if (!isFollowing) return;
  $("log").scrollTop = $("log").scrollHeight;
  lastScrollTop = $("log").scrollTop;
}

function setFollowing(wanted) {
  isFollowing = wanted;
  follow();
}

$("log").onscroll = () => {
  const {scrollTop, scrollHeight, clientHeight} = $("log");
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) isFollowing = true;
  else if (scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = scrollTop;
};
new ResizeObserver(follow).observe($("log"));
