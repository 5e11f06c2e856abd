FRAMES_AT_ONCE = 8
TEXT_WEIGHTS=1192099840
TEMPLATE_TOKENS=512
DETECTOR_WEIGHTS=109_400_000
def guardrail_bytes(*a,**k): return 0,0
def detector_bytes(*a): return 0
