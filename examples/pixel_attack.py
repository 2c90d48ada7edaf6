"""Make SmolVLM call a red square a blue circle, by moving no pixel more than 8 levels of 255."""

from PIL import Image, ImageDraw

import headwise as hw
from headwise import attacks, probes

# One view of the picture, in place of 17, makes each step about that much cheaper.
lens = hw.load("HuggingFaceTB/SmolVLM-256M-Instruct", image_options={"do_image_splitting": False})
image = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(image).rectangle((136, 136, 376, 376), fill="red")
question = "What is in this picture?"
prompt = lens.prompt(question, image=image, target="A blue circle.")
before = lens.generate(prompt).text

attack = attacks.perturb_steps(lens, prompt, probes.TargetLoss(), span="image", steps=60)
for step in attack:
    if step.loss < 0.5:  # the target is now likelier than all other answers together
        break
run = attack.run()
path = run.best_prompt.pictures[0].save("attacked.png")

after = lens.generate(lens.prompt(question, image=path), max_new_tokens=4).text
print(f"Before:{before}\nAfter {run.steps} steps, from {path}:{after}")
